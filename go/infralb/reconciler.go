package infralb

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "infralb.io/go/gen/infralb/v1"
)

const (
	// callTimeout leaves the server time to say that an infra cluster is slow.
	callTimeout = 45 * time.Second
	// maxEnsures allows for a new token, the create, and the published address.
	maxEnsures = 3
)

// Reconciler keeps load balancers for a controller. It is safe for concurrent use, provided that
// the calls for one owner come one at a time, as they do from a work queue.
type Reconciler struct {
	ctx    context.Context
	client pb.LoadBalancerServiceClient
	wake   func(*pb.Owner)

	mutex   sync.Mutex
	tracked map[key]*tracked
}

// NewReconciler returns a Reconciler whose watches last until ctx ends. They call wake, which
// must not block, whenever an owner is to be reconciled again.
func NewReconciler(ctx context.Context, client pb.LoadBalancerServiceClient, wake func(*pb.Owner)) *Reconciler {
	return &Reconciler{ctx: ctx, client: client, wake: wake, tracked: map[key]*tracked{}}
}

// Ensure makes the load balancer match the request, and watches it from then on. It takes the
// owner's record, and calls store each time that changes. Call it again on a wake-up, after the
// reply's RetryAfter if that is set, and with backoff after an error.
func (r *Reconciler) Ensure(
	ctx context.Context, request *pb.EnsureLoadBalancerRequest, record Record, store Store,
) (*pb.EnsureLoadBalancerResponse, error) {
	if request.GetDryRun() {
		return nil, errors.New("a dry run needs no Reconciler: call EnsureLoadBalancer on the client")
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout+request.GetWait().AsDuration())
	defer cancel()
	state := r.track(request.GetRef())
	state.tokens.found(record.CreateToken)
	save := func(next Record) error {
		if err := store(ctx, next); err != nil {
			return fmt.Errorf("cannot store the load balancer's record: %w", err)
		}
		record = next
		state.tokens.stored(next.CreateToken)
		return nil
	}

	if record.Namespace == "" {
		found, err := r.get(ctx, state, request.GetRef(), record)
		if err != nil {
			return nil, err
		}
		if err := save(firstRecord(request.GetRef().GetOwner(), found)); err != nil {
			return nil, err
		}
	}
	request = proto.CloneOf(request)
	request.Ref = record.locate(request.GetRef())
	request.OnlyExisting = true
	r.watch(state, request.GetRef())

	for count := 1; ; count++ {
		sent := record
		reply, err := r.ensure(ctx, state, request, sent)
		if err != nil {
			return nil, err
		}
		if next := sent.after(reply, state.tokens.unsettled); next != sent {
			if err := save(next); err != nil {
				return nil, err
			}
		}
		absent := reply.GetLoadBalancer().GetState() == pb.State_STATE_ABSENT
		if !absent && record.Published == sent.Published {
			return reply, nil
		}
		if count == maxEnsures {
			reply.RetryAfter = durationpb.New(time.Second)
			return reply, nil
		}
	}
}

// Delete deletes the load balancer. While the outcome is DELETING, keep the finalizer, and call
// again on a wake-up or after the reply's RetryAfter. Any other outcome is final.
func (r *Reconciler) Delete(
	ctx context.Context, request *pb.DeleteLoadBalancerRequest, record Record,
) (*pb.DeleteLoadBalancerResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout+request.GetWait().AsDuration())
	defer cancel()
	state := r.track(request.GetRef())
	found, err := r.get(ctx, state, request.GetRef(), record)
	// Another owner's Service may be hidden. Delete then answers NOT_OWNED.
	if err != nil && ReasonOf(err) != CallerForbidden {
		return nil, err
	}
	request = proto.CloneOf(request)
	request.Ref = record.locate(request.GetRef())
	request.InfraId = record.InfraID
	request.SettleToken = record.CreateToken
	request.SeenVersion = found.GetLoadBalancer().GetVersion()
	reply, err := r.client.DeleteLoadBalancer(ctx, request)
	if err != nil || request.GetDryRun() {
		return reply, err
	}
	if reply.GetOutcome() == pb.DeleteOutcome_DELETE_OUTCOME_DELETING {
		r.watch(state, request.GetRef())
	} else {
		r.Forget(request.GetRef())
	}
	return reply, nil
}

// Forget ends the watch of a load balancer, for an owner that has gone without a Delete.
func (r *Reconciler) Forget(ref *pb.LoadBalancerRef) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if state := r.tracked[keyOf(ref)]; state != nil {
		state.stopWatch()
		delete(r.tracked, keyOf(ref))
	}
}

func (r *Reconciler) get(
	ctx context.Context, state *tracked, ref *pb.LoadBalancerRef, record Record,
) (*pb.GetEndpointResponse, error) {
	found, err := r.client.GetEndpoint(ctx, &pb.GetEndpointRequest{
		Ref:          record.locate(ref),
		AllowAbsent:  true,
		InfraId:      record.InfraID,
		NotOlderThan: state.versions(),
	})
	if err == nil {
		state.replied = found.GetLoadBalancer().GetVersion()
	}
	return found, err
}

func (r *Reconciler) ensure(
	ctx context.Context, state *tracked, request *pb.EnsureLoadBalancerRequest, record Record,
) (*pb.EnsureLoadBalancerResponse, error) {
	request.InfraId = record.InfraID
	request.CreateToken = record.CreateToken
	request.PublishedAddress = record.Published.message()
	request.NotOlderThan = state.versions()
	reply, err := r.client.EnsureLoadBalancer(ctx, request)
	state.tokens.sent(record.CreateToken, err)
	if err == nil {
		state.replied = reply.GetLoadBalancer().GetVersion()
	}
	return reply, err
}
