package infralb

import (
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Reason says why the server refused a call. Later servers may add reasons.
type Reason string

// The reasons, which docs/api.md explains.
const (
	CallerForbidden      Reason = "CALLER_FORBIDDEN"
	CallerUnknown        Reason = "CALLER_UNKNOWN"
	Conflict             Reason = "CONFLICT"
	ImmutableField       Reason = "IMMUTABLE_FIELD"
	InfraChanged         Reason = "INFRA_CHANGED"
	InfraForbidden       Reason = "INFRA_FORBIDDEN"
	InfraRejected        Reason = "INFRA_REJECTED"
	InfraUnauthorized    Reason = "INFRA_UNAUTHORIZED"
	InfraUnreachable     Reason = "INFRA_UNREACHABLE"
	InvalidField         Reason = "INVALID_FIELD"
	KubeconfigInvalid    Reason = "KUBECONFIG_INVALID"
	KubeconfigUnsafe     Reason = "KUBECONFIG_UNSAFE"
	NameTaken            Reason = "NAME_TAKEN"
	NamespaceMissing     Reason = "NAMESPACE_MISSING"
	NamespaceTerminating Reason = "NAMESPACE_TERMINATING"
	Overloaded           Reason = "OVERLOADED"
	PolicyDenied         Reason = "POLICY_DENIED"
	QuotaExceeded        Reason = "QUOTA_EXCEEDED"
	SecretNotAllowed     Reason = "SECRET_NOT_ALLOWED"
	SecretNotFound       Reason = "SECRET_NOT_FOUND"
	ServiceNotFound      Reason = "SERVICE_NOT_FOUND"
	WatchEnded           Reason = "WATCH_ENDED"
	WouldDisrupt         Reason = "WOULD_DISRUPT"
)

// ReasonOf is empty unless err is, or wraps, a refusal by infralb itself.
func ReasonOf(err error) Reason {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "infralb.io" {
			return Reason(info.GetReason())
		}
	}
	return ""
}

// RetryDelay is how long the server asks its caller to wait, or zero if it does not say.
func RetryDelay(err error) time.Duration {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return info.GetRetryDelay().AsDuration()
		}
	}
	return 0
}

// isDefinite reports whether a call that ended with err can have no further effect.
func isDefinite(err error) bool {
	switch status.Code(err) {
	case codes.OK:
		return true
	case codes.Unavailable, codes.Aborted, codes.DeadlineExceeded:
		return false
	default:
		return ReasonOf(err) != ""
	}
}
