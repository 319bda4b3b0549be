package infralb

import (
	"context"
	"net"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	pb "infralb.io/go/gen/infralb/v1"
)

// server answers as its test says.
type server struct {
	pb.UnimplementedLoadBalancerServiceServer
	ensure func(*pb.EnsureLoadBalancerRequest) (*pb.EnsureLoadBalancerResponse, error)
	delete func(*pb.DeleteLoadBalancerRequest) (*pb.DeleteLoadBalancerResponse, error)
	// requests has what the stream was sent. A nil in messages ends the stream.
	requests chan *pb.WatchLoadBalancersRequest
	messages chan *pb.WatchLoadBalancersResponse
	woken    chan string
}

func (s *server) EnsureLoadBalancer(_ context.Context, request *pb.EnsureLoadBalancerRequest) (*pb.EnsureLoadBalancerResponse, error) {
	return s.ensure(request)
}

func (s *server) DeleteLoadBalancer(_ context.Context, request *pb.DeleteLoadBalancerRequest) (*pb.DeleteLoadBalancerResponse, error) {
	return s.delete(request)
}

func (s *server) WatchLoadBalancers(stream pb.LoadBalancerService_WatchLoadBalancersServer) error {
	go func() {
		for request, err := stream.Recv(); err == nil; request, err = stream.Recv() {
			s.requests <- request
		}
	}()
	for {
		select {
		case message := <-s.messages:
			if message == nil || stream.Send(message) != nil {
				return nil
			}
		case <-stream.Context().Done():
			return nil
		}
	}
}

// serve returns a client from Dial, and the options that reach the same server without it.
func serve(t *testing.T, service pb.LoadBalancerServiceServer, extra ...grpc.ServerOption) (*Client, []grpc.DialOption) {
	listener, running := bufconn.Listen(1<<16), grpc.NewServer(extra...)
	pb.RegisterLoadBalancerServiceServer(running, service)
	go running.Serve(listener)
	t.Cleanup(running.Stop)
	dialer := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) })
	options := []grpc.DialOption{dialer, grpc.WithTransportCredentials(insecure.NewCredentials())}
	client, err := Dial(Config{Server: "passthrough:///test"}, options...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client, options
}

// start returns a server that has every Service in the namespace "vms", and its Reconciler.
func start(t *testing.T) (*server, *Reconciler) {
	s := &server{
		requests: make(chan *pb.WatchLoadBalancersRequest, 16),
		messages: make(chan *pb.WatchLoadBalancersResponse, 16),
		woken:    make(chan string, 16),
	}
	s.ensure = func(*pb.EnsureLoadBalancerRequest) (*pb.EnsureLoadBalancerResponse, error) {
		answer := reply(unchanged, pending, "", none)
		answer.LoadBalancer.Ref = &pb.LoadBalancerRef{Name: "lb", Namespace: "vms"}
		return answer, nil
	}
	client, _ := serve(t, s)
	return s, NewReconciler(t.Context(), client, func(owner *pb.Owner) { s.woken <- owner.Name })
}

func refOf(owner, namespace string) *pb.LoadBalancerRef {
	return &pb.LoadBalancerRef{
		Owner: &pb.Owner{Namespace: "team", Name: owner}, Name: "lb", Namespace: namespace,
		KubeconfigSecret: &pb.SecretRef{Name: "infra"},
	}
}

func next[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(10 * time.Second):
		t.Fatal("nothing arrived")
	}
	return value
}
