package infralb

import (
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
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
	OwnedElsewhere       Reason = "OWNED_ELSEWHERE"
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
	return Reason(errorInfo(err).GetReason())
}

// RetryDelay is how long the server asks its caller to wait, or zero if it does not say.
func RetryDelay(err error) time.Duration {
	return detail[*errdetails.RetryInfo](err).GetRetryDelay().AsDuration()
}

func errorInfo(err error) *errdetails.ErrorInfo {
	if info := detail[*errdetails.ErrorInfo](err); info.GetDomain() == "infralb.io" {
		return info
	}
	return nil
}

// detail returns the first of err's details that is a T, or nil.
func detail[T any](err error) (none T) {
	for _, detail := range status.Convert(err).Details() {
		if found, ok := detail.(T); ok {
			return found
		}
	}
	return none
}
