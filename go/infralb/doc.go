// Package infralb calls an infralb server from a controller.
//
// [Dial] connects, [ReasonOf] reads an error, and a [Reconciler] makes the calls in the order
// that neither leaks a Service nor misses a change, whichever replica answers.
package infralb

//go:generate sh -c "cd .. && buf generate"
