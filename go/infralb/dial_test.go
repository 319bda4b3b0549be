package infralb

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestEachCallSendsThePresentToken(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	if _, err := tokenFile(path).GetRequestMetadata(t.Context()); err == nil {
		t.Error("a missing file gave a token")
	}
	for _, token := range []string{"old", "new"} {
		if err := os.WriteFile(path, []byte(token+"\r\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		metadata, err := tokenFile(path).GetRequestMetadata(t.Context())
		if err != nil || metadata["authorization"] != "Bearer "+token {
			t.Errorf("got %v, %v", metadata, err)
		}
	}
}

func TestAMissingCAIsNamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ca.crt")
	if _, err := Dial(Config{Server: "localhost:1", CAFile: path}); err == nil || !strings.Contains(err.Error(), path) {
		t.Errorf("got %v", err)
	}
}
