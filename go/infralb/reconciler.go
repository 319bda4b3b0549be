package infralb

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "infralb.io/go/gen/infralb/v1"
)

const (
	// callTimeout leaves the server time to say that an infra cluster is slow.
	callTimeout = 45 * time.Second
	// maxEnsures keeps an owner whose placement never settles from holding a worker.
	maxEnsures = 4
)

// Reconciler keeps load balancers for a controller. It is safe for concurrent use, provided that
// the calls for one owner come one at a time, as they do from a work queue.
type Reconciler struct {
	client pb.LoadBalancerServiceClient
	watch  *watch
	// tracked maps a key to its *tracked.
	tracked sync.Map
}

// tracked is what this process knows of one load balancer.
type tracked struct {
	// followed is zero until the server has said where the Service is.
	followed target
	// version is that of the last reply.
	version string
	// deleting maps the stored placement to the one that the last Delete gave for the next.
	deleting map[string]string
}

// NewReconciler returns a Reconciler whose watch lasts until ctx ends. It calls wake, which
// must not block, whenever an owner is to be reconciled again.
func NewReconciler(ctx context.Context, client pb.LoadBalancerServiceClient, wake func(*pb.Owner)) *Reconciler {
	return &Reconciler{client: client, watch: newWatch(ctx, client, wake)}
}

// Ensure makes the load balancer match the request, and watches it from then on. It takes the
// owner's record, and calls store each time that changes. Call it again on a wake-up, after the
// reply's RetryAfter if that is set, and with backoff after an error. A dry run stores and
// watches nothing.
func (r *Reconciler) Ensure(
	ctx context.Context, request *pb.EnsureLoadBalancerRequest, record Record, store Store,
) (*pb.EnsureLoadBalancerResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout+request.GetWait().AsDuration())
	defer cancel()
	request = withMinVersion(request)
	for count := 1; ; count++ {
		reply, err := r.ensure(ctx, request, record.Placement)
		if err != nil || request.GetDryRun() {
			return reply, err
		}
		next := record.after(reply)
		if next != record {
			if err := store(ctx, next); err != nil {
				return nil, fmt.Errorf("cannot store the load balancer's record: %w", err)
			}
		}
		if next.Placement == record.Placement && (!isDeferred(reply) || reply.RetryAfter != nil) {
			return reply, nil
		}
		if count == maxEnsures {
			reply.RetryAfter = durationpb.New(time.Second)
			return reply, nil
		}
		record = next
	}
}

// Delete deletes the load balancer. While the outcome is DELETING, keep the finalizer, and call
// again on a wake-up or after the reply's RetryAfter. Any other outcome is final.
func (r *Reconciler) Delete(
	ctx context.Context, request *pb.DeleteLoadBalancerRequest, record Record,
) (*pb.DeleteLoadBalancerResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout+request.GetWait().AsDuration())
	defer cancel()
	request = withMinVersion(request)
	ref := request.GetRef()
	state := r.track(ref, request.GetDryRun())
	request.Placement = new(cmp.Or(state.deleting[record.Placement], record.Placement))
	reply, err := r.client.DeleteLoadBalancer(ctx, request)
	if err != nil || request.GetDryRun() {
		return reply, explainOldServer(err)
	}
	if reply.GetOutcome() != pb.DeleteOutcome_DELETE_OUTCOME_DELETING {
		r.Forget(ref)
		return reply, nil
	}
	state.version = cmp.Or(reply.GetVersion(), state.version)
	if reply.GetPlacement() != "" {
		state.deleting = map[string]string{record.Placement: reply.GetPlacement()}
	}
	r.follow(state, cmp.Or(state.followed, targetOf(ref)))
	return reply, nil
}

// Forget ends the watch of a load balancer, for an owner that is paused or has gone without a Delete.
func (r *Reconciler) Forget(ref *pb.LoadBalancerRef) {
	if state, found := r.tracked.LoadAndDelete(targetOf(ref).key); found {
		r.watch.forget(state.(*tracked).followed)
	}
}

// ensure makes one call, and follows the Service that it was about.
func (r *Reconciler) ensure(
	ctx context.Context, request *pb.EnsureLoadBalancerRequest, placement string,
) (*pb.EnsureLoadBalancerResponse, error) {
	state := r.track(request.GetRef(), request.GetDryRun())
	watched, _ := r.watch.seen(state.followed)
	request.Placement = &placement
	request.NotOlderThan = versions(state.version, watched)
	reply, err := r.client.EnsureLoadBalancer(ctx, request)
	if request.GetDryRun() {
		return reply, explainOldServer(err)
	}
	found := targetOf(request.GetRef())
	if err != nil {
		// Only a ref that the server has accepted is followed: a malformed one could end the stream for all.
		if found.namespace = errorInfo(err).GetMetadata()["namespace"]; found.namespace != "" {
			r.follow(state, cmp.Or(state.followed, found))
		}
		return nil, explainOldServer(err)
	}
	// The placement can put the Service elsewhere than the request's ref.
	balancer := reply.GetLoadBalancer()
	found.namespace = cmp.Or(balancer.GetRef().GetNamespace(), found.namespace)
	found.name = cmp.Or(balancer.GetRef().GetName(), found.name)
	r.follow(state, found)
	state.version = cmp.Or(balancer.GetVersion(), state.version)
	state.deleting = nil
	// Credentials that may not watch are polled.
	if _, failed := r.watch.seen(found); failed && reply.RetryAfter == nil {
		reply.RetryAfter = durationpb.New(lastBackoff)
	}
	return reply, nil
}

// track returns what is known of ref. A dry run leaves no trace.
func (r *Reconciler) track(ref *pb.LoadBalancerRef, dryRun bool) *tracked {
	if dryRun {
		return &tracked{}
	}
	wanted := targetOf(ref)
	entry, _ := r.tracked.LoadOrStore(wanted.key, &tracked{})
	state := entry.(*tracked)
	// Another Secret may name another infra cluster, where the versions mean nothing.
	if state.followed.secret != wanted.secret {
		r.watch.forget(state.followed)
		*state = tracked{}
	}
	return state
}

func (r *Reconciler) follow(state *tracked, next target) {
	if next != state.followed {
		r.watch.forget(state.followed)
		r.watch.follow(next)
		state.followed = next
	}
}

// versions are those of the last reply and of the last watch message, where there are any.
func versions(replied, watched string) []string {
	return slices.DeleteFunc(slices.Compact([]string{replied, watched}), func(version string) bool { return version == "" })
}
