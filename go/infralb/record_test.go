package infralb

import (
	"encoding/json"
	"testing"

	pb "infralb.io/go/gen/infralb/v1"
)

var (
	first  = Address{pb.AddressKind_ADDRESS_KIND_INGRESS, "192.0.2.1", 6443}
	second = Address{pb.AddressKind_ADDRESS_KIND_INGRESS, "192.0.2.2", 6443}
)

func TestAReplyLeadsToTheNextRecord(t *testing.T) {
	reply := func(state pb.State, addresses ...Address) *pb.EnsureLoadBalancerResponse {
		balancer := &pb.LoadBalancer{State: state, InfraId: "infra"}
		for _, address := range addresses {
			balancer.Addresses = append(balancer.Addresses, address.message())
		}
		return &pb.EnsureLoadBalancerResponse{LoadBalancer: balancer}
	}
	absent := &pb.EnsureLoadBalancerResponse{LoadBalancer: &pb.LoadBalancer{State: pb.State_STATE_ABSENT}, CreateToken: "new"}
	matched := reply(pb.State_STATE_READY, first, second)
	matched.LoadBalancer.PublishedAddress = second.message()
	working := Record{InfraID: "infra", Published: first}

	for name, test := range map[string]struct {
		before    Record
		reply     *pb.EnsureLoadBalancerResponse
		keepToken bool
		want      Record
	}{
		"a missing Service brings a token and loses nothing": {
			working, absent, false, Record{InfraID: "infra", Published: first, CreateToken: "new"},
		},
		"an answered create clears the token": {
			Record{CreateToken: "old"}, reply(pb.State_STATE_PENDING), false, Record{InfraID: "infra"},
		},
		"an unanswered one keeps it": {
			Record{CreateToken: "old"}, reply(pb.State_STATE_PENDING), true, Record{InfraID: "infra", CreateToken: "old"},
		},
		"a pending Service publishes nothing": {
			Record{}, reply(pb.State_STATE_PENDING, first), false, Record{InfraID: "infra"},
		},
		"a ready one publishes its first address": {Record{}, reply(pb.State_STATE_READY, first, second), false, working},
		"the address in use comes before that":    {Record{}, matched, false, Record{InfraID: "infra", Published: second}},
		"a published address never changes":       {working, reply(pb.State_STATE_READY, second), false, working},
	} {
		if got := test.before.after(test.reply, test.keepToken); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

func TestTheFirstRecordTakesOnlyTheOwnersAddress(t *testing.T) {
	owner := &pb.Owner{Namespace: "team", Name: "prod"}
	for name, test := range map[string]struct {
		state pb.State
		owner *pb.Owner
		want  Record
	}{
		"absent":      {pb.State_STATE_ABSENT, owner, Record{Namespace: "vms", CreateToken: "token"}},
		"the owner's": {pb.State_STATE_READY, owner, Record{Namespace: "vms", Published: first}},
		"another's":   {pb.State_STATE_READY, &pb.Owner{Namespace: "team", Name: "test"}, Record{Namespace: "vms"}},
		"nobody's":    {pb.State_STATE_READY, nil, Record{Namespace: "vms"}},
	} {
		ref := &pb.LoadBalancerRef{Owner: test.owner, Namespace: "vms"}
		balancer := &pb.LoadBalancer{Ref: ref, State: test.state, PublishedAddress: first.message()}
		if got := firstRecord(owner, &pb.GetEndpointResponse{LoadBalancer: balancer, CreateToken: "token"}); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

func TestTheRecordedNamespaceWinsAndTheCallersRefIsLeftAlone(t *testing.T) {
	ref := &pb.LoadBalancerRef{Namespace: "edited"}
	if got := (Record{Namespace: "vms"}).locate(ref); got.Namespace != "vms" || ref.Namespace != "edited" {
		t.Errorf("got %v from %v", got, ref)
	}
	if got := (Record{}).locate(ref); got.Namespace != "edited" {
		t.Errorf("got %v without a record", got)
	}
}

func TestTheStoredFormatStaysReadable(t *testing.T) {
	for text, record := range map[string]Record{
		`{}`: {},
		`{"namespace":"a","infraID":"b","createToken":"c","published":{"kind":2,"host":"192.0.2.1","port":6443}}`: {"a", "b", "c", first},
	} {
		if written, err := json.Marshal(record); err != nil || string(written) != text {
			t.Errorf("wrote %s (%v), want %s", written, err, text)
		}
	}
}
