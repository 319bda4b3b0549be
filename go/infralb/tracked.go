package infralb

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	pb "infralb.io/go/gen/infralb/v1"
)

const (
	firstBackoff = 100 * time.Millisecond
	lastBackoff  = 15 * time.Second
)

type key struct{ kind, namespace, owner, name string }

func keyOf(ref *pb.LoadBalancerRef) key {
	owner := ref.GetOwner()
	return key{owner.GetKind(), owner.GetNamespace(), owner.GetName(), ref.GetName()}
}

// tracked is what this process knows of one load balancer. Its watch writes only `watched`.
type tracked struct {
	tokens    tokens
	replied   string
	watched   atomic.Pointer[string]
	ref       *pb.LoadBalancerRef
	stopWatch context.CancelFunc
}

// versions are those of the last reply and of the last watch message.
func (t *tracked) versions() []string {
	var versions []string
	if t.replied != "" {
		versions = append(versions, t.replied)
	}
	if watched := t.watched.Load(); watched != nil && *watched != "" && *watched != t.replied {
		versions = append(versions, *watched)
	}
	return versions
}

// tokens decides whether the stored create token may be cleared.
type tokens struct {
	// own is the last token that this process stored.
	own string
	// unsettled is set once an Ensure with a token may have gone unanswered, here or elsewhere.
	unsettled bool
}

func (t *tokens) found(token string) {
	if token != "" && token != t.own {
		t.unsettled = true
	}
}

func (t *tokens) stored(token string) {
	if token != "" {
		t.own = token
	}
}

func (t *tokens) sent(token string, err error) {
	if token != "" && !isDefinite(err) {
		t.unsettled = true
	}
}

func (r *Reconciler) track(ref *pb.LoadBalancerRef) *tracked {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.tracked[keyOf(ref)] == nil {
		r.tracked[keyOf(ref)] = &tracked{stopWatch: func() {}}
	}
	return r.tracked[keyOf(ref)]
}

// watch keeps a stream open on ref, unless there is one already.
func (r *Reconciler) watch(state *tracked, ref *pb.LoadBalancerRef) {
	if proto.Equal(state.ref, ref) {
		return
	}
	state.stopWatch()
	ctx, cancel := context.WithCancel(r.ctx)
	state.ref = ref
	state.stopWatch = cancel
	go func() {
		backoff := firstBackoff
		for {
			opened := time.Now()
			err := r.receive(ctx, state, ref)
			if time.Since(opened) > lastBackoff {
				backoff = firstBackoff
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(max(RetryDelay(err), backoff/2+rand.N(backoff/2))):
			}
			backoff = min(2*backoff, lastBackoff)
			// The owner then shows the outage, or polls if its credentials may not watch.
			r.wake(ref.GetOwner())
		}
	}()
}

// receive wakes the owner for each message, until the stream ends.
func (r *Reconciler) receive(ctx context.Context, state *tracked, ref *pb.LoadBalancerRef) error {
	stream, err := r.client.WatchEndpoint(ctx, &pb.WatchEndpointRequest{Ref: ref})
	if err != nil {
		return err
	}
	for {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		state.watched.Store(new(message.GetLoadBalancer().GetVersion()))
		r.wake(ref.GetOwner())
	}
}
