package infralb

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "infralb.io/go/gen/infralb/v1"
)

func TestEnsureStoresAndCallsAgain(t *testing.T) {
	type replies = []*pb.EnsureLoadBalancerResponse
	later := reply(deferred, absent, "", none)
	later.RetryAfter = durationpb.New(time.Minute)
	token := func(placement string) *pb.EnsureLoadBalancerResponse { return reply(deferred, absent, placement, none) }
	made := reply(unchanged, ready, "b", first)
	for name, test := range map[string]struct {
		replies           replies
		dryRun, conflicts bool
		sent              []string
		stored            []Record
		retry             time.Duration
	}{
		"a new owner":      {replies: replies{token("a"), made, made}, sent: []string{"", "a", "b"}, stored: []Record{{"a", none}, {"b", first}}},
		"only the address": {replies: replies{reply(unchanged, ready, "", first)}, sent: []string{""}, stored: []Record{{"", first}}},
		"told to wait":     {replies: replies{later}, sent: []string{""}, retry: time.Minute},
		"never settling":   {replies: slices.Repeat(replies{token("")}, maxEnsures), sent: make([]string, maxEnsures), retry: time.Second},
		"a dry run":        {replies: replies{token("a")}, dryRun: true, sent: []string{""}},
		"a stale owner":    {replies: replies{token("a")}, conflicts: true, sent: []string{""}},
	} {
		s, balancers := start(t)
		var sent []string
		s.ensure = func(request *pb.EnsureLoadBalancerRequest) (*pb.EnsureLoadBalancerResponse, error) {
			sent = append(sent, *request.Placement)
			return test.replies[len(sent)-1], nil
		}
		var stored []Record
		store := func(_ context.Context, record Record) error {
			if test.conflicts {
				return errors.New("conflict")
			}
			stored = append(stored, record)
			return nil
		}
		request := &pb.EnsureLoadBalancerRequest{Ref: refOf("a", ""), DryRun: test.dryRun}
		got, err := balancers.Ensure(t.Context(), request, Record{}, store)
		if (err != nil) != test.conflicts || got.GetRetryAfter().AsDuration() != test.retry ||
			!slices.Equal(sent, test.sent) || !slices.Equal(stored, test.stored) {
			t.Errorf("%s: sent %q, stored %v, got %v, %v", name, sent, stored, got, err)
		}
	}
}

func TestDeletePassesOnTheRepliedPlacement(t *testing.T) {
	s, balancers := start(t)
	var sent []string
	outcome := pb.DeleteOutcome_DELETE_OUTCOME_DELETING
	s.delete = func(request *pb.DeleteLoadBalancerRequest) (*pb.DeleteLoadBalancerResponse, error) {
		sent = append(sent, *request.Placement)
		return &pb.DeleteLoadBalancerResponse{Outcome: outcome, Placement: "replied"}, nil
	}
	request := &pb.DeleteLoadBalancerRequest{Ref: refOf("a", "")}
	balancers.Delete(t.Context(), request, Record{Placement: "stored"})
	expect(t, next(t, s.requests).Follow, request.Ref)
	outcome = pb.DeleteOutcome_DELETE_OUTCOME_DELETED
	balancers.Delete(t.Context(), request, Record{Placement: "stored"})
	expect(t, next(t, s.requests).Forget, request.Ref)
	if !slices.Equal(sent, []string{"stored", "replied"}) {
		t.Errorf("sent %q", sent)
	}
}
