package infralb

import (
	"context"
	"slices"
	"testing"
)

func TestATokenIsSettledOnlyIfThisProcessSawEveryAnswer(t *testing.T) {
	for name, test := range map[string]struct {
		history   func(*tokens)
		unsettled bool
	}{
		"stored and answered":        {func(s *tokens) { s.found(""); s.stored("a"); s.sent("a", nil) }, false},
		"read again from a cache":    {func(s *tokens) { s.stored("a"); s.stored(""); s.found("a") }, false},
		"unanswered without a token": {func(s *tokens) { s.sent("", context.DeadlineExceeded) }, false},
		"unanswered, then answered":  {func(s *tokens) { s.sent("a", context.DeadlineExceeded); s.sent("a", nil) }, true},
		"an earlier process's":       {func(s *tokens) { s.found("a"); s.stored("b"); s.sent("b", nil) }, true},
	} {
		var state tokens
		test.history(&state)
		if state.unsettled != test.unsettled {
			t.Errorf("%s: unsettled is %v", name, state.unsettled)
		}
	}
}

func TestACallNamesTheLastReplyAndTheLastWatchMessage(t *testing.T) {
	for _, test := range []struct {
		replied string
		watched *string
		want    []string
	}{
		{"", nil, nil},
		{"a", nil, []string{"a"}},
		{"", new("b"), []string{"b"}},
		{"a", new("a"), []string{"a"}},
		{"a", new("b"), []string{"a", "b"}},
	} {
		state := tracked{replied: test.replied}
		state.watched.Store(test.watched)
		if got := state.versions(); !slices.Equal(got, test.want) {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}
