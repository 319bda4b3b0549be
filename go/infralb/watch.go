package infralb

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	pb "infralb.io/go/gen/infralb/v1"
)

const (
	firstBackoff = 100 * time.Millisecond
	lastBackoff  = 15 * time.Second
)

// key names a load balancer, wherever its Service is.
type key struct{ ownerKind, ownerNamespace, ownerName, name string }

type secret struct{ namespace, name string }

// target is a LoadBalancerRef that can be compared.
type target struct {
	key
	namespace string
	secret    secret
}

func targetOf(ref *pb.LoadBalancerRef) target {
	owner, credentials := ref.GetOwner(), ref.GetKubeconfigSecret()
	return target{
		key{owner.GetKind(), owner.GetNamespace(), owner.GetName(), ref.GetName()},
		ref.GetNamespace(),
		secret{credentials.GetNamespace(), credentials.GetName()},
	}
}

func (t target) ref() *pb.LoadBalancerRef {
	owner := &pb.Owner{Kind: t.ownerKind, Namespace: t.ownerNamespace, Name: t.ownerName}
	ref := &pb.LoadBalancerRef{Owner: owner, Name: t.name, Namespace: t.namespace}
	if t.secret != (secret{}) {
		ref.KubeconfigSecret = &pb.SecretRef{Namespace: t.secret.namespace, Name: t.secret.name}
	}
	return ref
}

// watch follows load balancers on one stream. Its callers never wait for the network.
type watch struct {
	client pb.LoadBalancerServiceClient
	wake   func(*pb.Owner)
	// start opens the stream, once there is something to follow.
	start func()
	// changed tells the sender of unsent.
	changed chan struct{}

	mutex    sync.Mutex
	followed map[target]followed
	// unsent are those that the stream has yet to be told to follow or to forget.
	unsent map[target]bool
}

type followed struct {
	// users can exceed one, since a placement can lead two names to one Service.
	users int
	// version and failed are what the last message said.
	version string
	failed  bool
}

func newWatch(ctx context.Context, client pb.LoadBalancerServiceClient, wake func(*pb.Owner)) *watch {
	w := &watch{
		client: client, wake: wake, changed: make(chan struct{}, 1),
		followed: map[target]followed{}, unsent: map[target]bool{},
	}
	w.start = sync.OnceFunc(func() { go w.keepOpen(ctx) })
	return w
}

func (w *watch) follow(t target) {
	w.start()
	w.mutex.Lock()
	defer w.mutex.Unlock()
	entry := w.followed[t]
	entry.users++
	w.followed[t] = entry
	w.announce(t)
}

func (w *watch) forget(t target) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if entry, found := w.followed[t]; entry.users > 1 {
		entry.users--
		w.followed[t] = entry
	} else if found {
		delete(w.followed, t)
		w.announce(t)
	}
}

func (w *watch) seen(t target) (version string, failed bool) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.followed[t].version, w.followed[t].failed
}

// announce needs the mutex held.
func (w *watch) announce(t target) {
	w.unsent[t] = true
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *watch) keepOpen(ctx context.Context) {
	for backoff := firstBackoff; ; backoff = min(2*backoff, lastBackoff) {
		opened := time.Now()
		err := w.stream(ctx)
		if time.Since(opened) > lastBackoff {
			backoff = firstBackoff
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(max(RetryDelay(err), backoff/2+rand.N(backoff/2))):
		}
		w.mutex.Lock()
		clear(w.unsent)
		all := slices.Collect(maps.Keys(w.followed))
		for _, t := range all {
			w.announce(t)
		}
		w.mutex.Unlock()
		// Each owner calls the server next, and shows the outage if it lasts.
		for _, t := range all {
			w.wake(t.ref().Owner)
		}
	}
}

// stream wakes the owner of each message, until the stream ends.
func (w *watch) stream(ctx context.Context) error {
	// A sender that outlived its stream would take the next one's requests.
	var sender sync.WaitGroup
	defer sender.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := w.client.WatchLoadBalancers(ctx)
	if err != nil {
		return err
	}
	sender.Go(func() { w.send(ctx, stream) })
	for {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		t := targetOf(message.GetRef())
		w.mutex.Lock()
		entry, found := w.followed[t]
		if found {
			w.followed[t] = followed{entry.users, message.GetLoadBalancer().GetVersion(), message.GetError() != nil}
		}
		w.mutex.Unlock()
		if found {
			w.wake(t.ref().Owner)
		}
	}
}

// send leaves its errors to Recv, which gets them too.
func (w *watch) send(ctx context.Context, stream pb.LoadBalancerService_WatchLoadBalancersClient) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.changed:
		}
		for _, request := range w.takeRequests() {
			if stream.Send(request) != nil {
				return
			}
		}
	}
}

// takeRequests puts one ref in each, since a message may have only 16 KiB.
func (w *watch) takeRequests() []*pb.WatchLoadBalancersRequest {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	var requests []*pb.WatchLoadBalancersRequest
	for t := range w.unsent {
		refs := []*pb.LoadBalancerRef{t.ref()}
		if _, found := w.followed[t]; found {
			requests = append(requests, &pb.WatchLoadBalancersRequest{Follow: refs})
		} else {
			requests = append(requests, &pb.WatchLoadBalancersRequest{Forget: refs})
		}
	}
	clear(w.unsent)
	return requests
}
