package infralb

import (
	"context"
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// withMinVersion returns a copy of request that a server before 0.2 refuses. Such a server would
// ignore the placement.
func withMinVersion[T proto.Message](request T) T {
	request = proto.CloneOf(request)
	message := request.ProtoReflect()
	field := message.Descriptor().Fields().ByName("min_server_version")
	if field != nil && message.IsValid() && !message.Has(field) {
		message.Set(field, protoreflect.ValueOfString("v0.2"))
	}
	return request
}

// explainOldServer replaces that refusal, which names the field as it was known before 0.2.
// The new error has no reason: INVALID_FIELD would tell the caller that retrying is no use.
func explainOldServer(err error) error {
	refused := slices.ContainsFunc(
		detail[*errdetails.BadRequest](err).GetFieldViolations(),
		func(violation *errdetails.BadRequest_FieldViolation) bool { return violation.GetField() == "infra_id" },
	)
	if refused || status.Code(err) == codes.Unimplemented {
		return status.Error(codes.Unimplemented, "the infralb server is older than 0.2 and has to be upgraded; nothing was changed")
	}
	return err
}

func interceptCall(
	ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	return explainOldServer(invoke(ctx, method, withMinVersion(request.(proto.Message)), reply, conn, options...))
}

func interceptStream(
	ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn,
	method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, description, conn, method, options...)
	return explainedStream{stream}, err
}

type explainedStream struct{ grpc.ClientStream }

func (s explainedStream) RecvMsg(message any) error {
	return explainOldServer(s.ClientStream.RecvMsg(message))
}
