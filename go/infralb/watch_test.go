package infralb

import (
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "infralb.io/go/gen/infralb/v1"
)

func expect(t *testing.T, got []*pb.LoadBalancerRef, want *pb.LoadBalancerRef) {
	t.Helper()
	if len(got) != 1 || !proto.Equal(got[0], want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func ensure(t *testing.T, balancers *Reconciler, ref *pb.LoadBalancerRef) *pb.EnsureLoadBalancerResponse {
	reply, _ := balancers.Ensure(t.Context(), &pb.EnsureLoadBalancerRequest{Ref: ref}, Record{}, nil)
	return reply
}

// following returns a Reconciler that follows the owners "a" and "b".
func following(t *testing.T) (*server, *Reconciler) {
	s, balancers := start(t)
	for _, owner := range []string{"a", "b"} {
		ensure(t, balancers, refOf(owner, ""))
		expect(t, next(t, s.requests).Follow, refOf(owner, "vms"))
	}
	return s, balancers
}

func TestAnErrorCostsOnlyItsOwner(t *testing.T) {
	s, balancers := following(t)
	s.messages <- &pb.WatchLoadBalancersResponse{Ref: refOf("b", "vms"), Error: &pb.WatchError{Reason: "INFRA_FORBIDDEN"}}
	if owner := next(t, s.woken); owner != "b" {
		t.Errorf("woke %s", owner)
	}
	if ensure(t, balancers, refOf("a", "")).RetryAfter != nil || ensure(t, balancers, refOf("b", "")).RetryAfter == nil {
		t.Error("b alone should be polled")
	}
}

func TestANewStreamIsRefilled(t *testing.T) {
	s, _ := following(t)
	s.messages <- nil
	woken := []string{next(t, s.woken), next(t, s.woken)}
	followed := []string{next(t, s.requests).Follow[0].Owner.Name, next(t, s.requests).Follow[0].Owner.Name}
	for _, owners := range [][]string{woken, followed} {
		if slices.Sort(owners); !slices.Equal(owners, []string{"a", "b"}) {
			t.Errorf("woke %q, followed %q", woken, followed)
		}
	}
}

func TestForgetSparesAServiceThatAnotherNameUses(t *testing.T) {
	s, balancers := following(t)
	renamed := refOf("a", "")
	renamed.Name = "renamed"
	ensure(t, balancers, renamed)
	next(t, s.requests)
	balancers.Forget(refOf("a", ""))
	balancers.Forget(refOf("b", ""))
	expect(t, next(t, s.requests).Forget, refOf("b", "vms"))
	balancers.Forget(renamed)
	expect(t, next(t, s.requests).Forget, refOf("a", "vms"))
}

func TestARefusalIsFollowedInItsNamespace(t *testing.T) {
	s, balancers := following(t)
	s.ensure = func(*pb.EnsureLoadBalancerRequest) (*pb.EnsureLoadBalancerResponse, error) {
		return nil, refusal(codes.AlreadyExists, "infralb.io", NameTaken)
	}
	ensure(t, balancers, refOf("a", ""))
	ensure(t, balancers, refOf("c", ""))
	expect(t, next(t, s.requests).Follow, refOf("c", "refused"))
}

func TestACallNamesTheVersionsOfItsCluster(t *testing.T) {
	s, balancers := following(t)
	s.messages <- &pb.WatchLoadBalancersResponse{Ref: refOf("a", "vms"), LoadBalancer: &pb.LoadBalancer{Version: "watched"}}
	next(t, s.woken)
	var sent []string
	s.ensure = func(request *pb.EnsureLoadBalancerRequest) (*pb.EnsureLoadBalancerResponse, error) {
		sent = request.NotOlderThan
		return reply(unchanged, pending, "", none), nil
	}
	ref := refOf("a", "")
	if ensure(t, balancers, ref); !slices.Equal(sent, []string{"replied", "watched"}) {
		t.Errorf("sent %q", sent)
	}
	ref.KubeconfigSecret.Name = "other"
	if ensure(t, balancers, ref); len(sent) > 0 {
		t.Errorf("sent %q with another Secret", sent)
	}
}
