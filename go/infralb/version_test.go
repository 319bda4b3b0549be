package infralb

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "infralb.io/go/gen/infralb/v1"
)

func TestAnOldServerIsNamed(t *testing.T) {
	refuse := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		versioned, known := request.(interface{ GetMinServerVersion() string })
		if !known {
			return handle(ctx, request)
		}
		if versioned.GetMinServerVersion() != "v0.2" {
			t.Errorf("%T has no min_server_version", request)
		}
		refused, _ := status.New(codes.InvalidArgument, "refused").WithDetails(
			&errdetails.ErrorInfo{Domain: "infralb.io", Reason: string(InvalidField)},
			&errdetails.BadRequest{FieldViolations: []*errdetails.BadRequest_FieldViolation{{Field: "infra_id"}}},
		)
		return nil, refused.Err()
	}
	check := func(_ any, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), "older than 0.2") || ReasonOf(err) != "" {
			t.Errorf("got %v", err)
		}
	}
	ctx := t.Context()
	client, options := serve(t, pb.UnimplementedLoadBalancerServiceServer{}, grpc.UnaryInterceptor(refuse))
	request := &pb.EnsureLoadBalancerRequest{}
	check(client.EnsureLoadBalancer(ctx, request))
	check(client.DeleteLoadBalancer(ctx, &pb.DeleteLoadBalancerRequest{}))
	check(client.GetEndpoint(ctx, &pb.GetEndpointRequest{}))
	check(client.PruneLoadBalancers(ctx, &pb.PruneLoadBalancersRequest{}))
	check(client.ClaimLoadBalancers(ctx, &pb.ClaimLoadBalancersRequest{}))
	stream, err := client.WatchLoadBalancers(ctx)
	if err != nil {
		t.Fatal(err)
	}
	check(stream.Recv())

	// A Reconciler may be given a client that is not from Dial.
	conn, err := grpc.NewClient("passthrough:///test", options...)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	balancers := NewReconciler(ctx, pb.NewLoadBalancerServiceClient(conn), nil)
	check(balancers.Ensure(ctx, request, Record{}, nil))
	check(balancers.Delete(ctx, &pb.DeleteLoadBalancerRequest{}, Record{}))
	if request.MinServerVersion != "" || request.Placement != nil {
		t.Errorf("the caller's request became %v", request)
	}
}
