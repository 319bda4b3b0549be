package infralb

import (
	"encoding/json"
	"testing"

	pb "infralb.io/go/gen/infralb/v1"
)

const (
	deferred  = pb.EnsureOutcome_ENSURE_OUTCOME_DEFERRED
	unchanged = pb.EnsureOutcome_ENSURE_OUTCOME_UNCHANGED
	absent    = pb.State_STATE_ABSENT
	pending   = pb.State_STATE_PENDING
	ready     = pb.State_STATE_READY
)

var (
	none   = Address{}
	first  = Address{pb.AddressKind_ADDRESS_KIND_INGRESS, "192.0.2.1", 6443}
	second = Address{pb.AddressKind_ADDRESS_KIND_INGRESS, "192.0.2.2", 6443}
)

func reply(outcome pb.EnsureOutcome, state pb.State, placement string, published Address) *pb.EnsureLoadBalancerResponse {
	balancer := &pb.LoadBalancer{State: state, Placement: placement, Version: "replied"}
	if published != none {
		endpoint := &pb.Endpoint{Host: published.Host, Port: published.Port}
		balancer.PublishedAddress = &pb.Address{Kind: published.Kind, Endpoint: endpoint}
	}
	return &pb.EnsureLoadBalancerResponse{Outcome: outcome, LoadBalancer: balancer}
}

func TestAReplyLeadsToTheNextRecord(t *testing.T) {
	lost := reply(unchanged, ready, "new", first)
	lost.LoadBalancer.Findings = []*pb.Finding{{Reason: "ADDRESS_CHANGED"}}
	for name, test := range map[string]struct {
		before Address
		reply  *pb.EnsureLoadBalancerResponse
		want   Address
	}{
		"ready publishes":                  {none, reply(unchanged, ready, "new", first), first},
		"a permitted move publishes":       {first, reply(unchanged, ready, "new", second), second},
		"pending publishes nothing":        {none, reply(unchanged, pending, "new", first), none},
		"pending loses nothing":            {first, reply(unchanged, pending, "new", none), first},
		"a lost address is not published":  {none, lost, none},
		"a lost address stays":             {first, lost, first},
		"deferred publishes nothing":       {none, reply(deferred, ready, "new", first), none},
		"deferred keeps the owner's":       {first, reply(deferred, absent, "new", first), first},
		"a copy loses the original's":      {first, reply(deferred, absent, "new", none), none},
		"a copy with its own loses it too": {first, reply(deferred, absent, "new", second), none},
	} {
		if got := (Record{"old", test.before}).after(test.reply); got != (Record{"new", test.want}) {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

func TestStoredRecordsSurviveARoundTrip(t *testing.T) {
	// As release ca54155 wrote them.
	const whole = `{"namespace":"a","infraID":"b","createToken":"c","published":{"kind":2,"host":"192.0.2.1","port":6443}}`
	const young = `{"namespace":"a","createToken":"c"}`
	for text, want := range map[string]Record{
		whole:               {whole, first},
		young:               {young, none},
		`{}`:                {},
		`null`:              {},
		`{"placement":"p"}`: {"p", none},
		`{"placement":"","published":{"kind":2,"host":"192.0.2.1","port":6443}}`: {"", first},
	} {
		for stored, round := []byte(text), 0; round < 2; round++ {
			var got Record
			if err := json.Unmarshal(stored, &got); err != nil || got != want {
				t.Errorf("%s: got %+v (%v), want %+v", stored, got, err, want)
			}
			stored, _ = json.Marshal(got)
		}
	}
}

func TestAMalformedRecordIsAnError(t *testing.T) {
	for _, text := range []string{`[]`, `{"placement":1}`, `{"published":"x"}`} {
		if json.Unmarshal([]byte(text), new(Record)) == nil {
			t.Errorf("%s was read", text)
		}
	}
}
