package infralb

import (
	"context"
	"fmt"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

func refusal(code codes.Code, domain string, reason Reason) error {
	detailed, err := status.New(code, "refused").WithDetails(
		&errdetails.RetryInfo{RetryDelay: durationpb.New(3 * time.Second)},
		&errdetails.ErrorInfo{Domain: domain, Reason: string(reason), Metadata: map[string]string{"namespace": "refused"}},
	)
	if err != nil {
		panic(err)
	}
	return detailed.Err()
}

func TestOnlyInfralbsOwnRefusalHasAReason(t *testing.T) {
	taken := refusal(codes.AlreadyExists, "infralb.io", NameTaken)
	for err, want := range map[error]Reason{
		nil:                              "",
		taken:                            NameTaken,
		fmt.Errorf("wrapped: %w", taken): NameTaken,
		refusal(codes.AlreadyExists, "proxy.example.net", NameTaken): "",
		context.Canceled: "",
	} {
		if got := ReasonOf(err); got != want {
			t.Errorf("%v: got %q, want %q", err, got, want)
		}
	}
}

func TestTheRetryDelayIsTheServersOrZero(t *testing.T) {
	if got := RetryDelay(refusal(codes.Unavailable, "infralb.io", Overloaded)); got != 3*time.Second {
		t.Errorf("got %v", got)
	}
	if got := RetryDelay(context.Canceled); got != 0 {
		t.Errorf("got %v without RetryInfo", got)
	}
}
