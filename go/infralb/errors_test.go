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
		&errdetails.ErrorInfo{Domain: domain, Reason: string(reason)},
	)
	if err != nil {
		panic(err)
	}
	return detailed.Err()
}

func TestOnlyInfralbsOwnRefusalHasAReasonAndCanBeDefinite(t *testing.T) {
	taken := refusal(codes.AlreadyExists, "infralb.io", NameTaken)
	for _, test := range []struct {
		err      error
		reason   Reason
		definite bool
	}{
		{nil, "", true},
		{taken, NameTaken, true},
		{fmt.Errorf("wrapped: %w", taken), NameTaken, true},
		{refusal(codes.Unavailable, "infralb.io", InfraUnreachable), InfraUnreachable, false},
		{refusal(codes.Aborted, "infralb.io", Conflict), Conflict, false},
		{refusal(codes.AlreadyExists, "proxy.example.net", NameTaken), "", false},
		{status.Error(codes.Internal, "stream reset"), "", false},
		{context.Canceled, "", false},
	} {
		if reason, definite := ReasonOf(test.err), isDefinite(test.err); reason != test.reason || definite != test.definite {
			t.Errorf("%v: got %q and %v, want %q and %v", test.err, reason, definite, test.reason, test.definite)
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
