// Package fuseloop mounts a FUSE file system and carries its requests to a [Handler].
// It knows nothing of what the files mean.
//
// go-fuse decodes most requests, but the loop is this package's own. A small read costs
// little more than waking one thread, so the loop is built to wake as few as it can.
//
// # Workers and the reader
//
// A worker is a goroutine with buffers of its own. It reads one request from the device,
// runs the handler and writes the reply, with no hand-over in between. At most one worker
// at a time is the reader, which alone may read the device. While there is none, the
// device is in an epoll set on which the idle workers sleep:
//
//	           a request arrives            it has read a request
//	sleeping ---------------------> reader -----------------------> handling
//	    ^                           |    ^                           |    |
//	    +---------------------------+    +---------------------------+    |
//	    |  nothing came within Spin        done, and there is no reader   |
//	    +-----------------------------------------------------------------+
//	                      done, and another worker is the reader
//
// So a client that sends one request after another is served by one worker that never
// sleeps, and a handler that blocks for an hour holds up nobody: the next request wakes a
// sleeper, and the last sleeper to wake starts another. The reader answers a few requests
// without giving up its role: LOOKUP, GETATTR, FORGET, and the reads that [Handler.ReadNow]
// takes. Their handlers must never block, but see [Loop.MayBlock].
//
// # Batches
//
// When several clients are busy, the reader looks for more small reads, or small writes,
// that are already waiting and that [Handler.CanBatch] accepts. It gives them to
// [Handler.TransferBatch] as one transfer, so that they share a network round trip.
// It never waits for a batch to fill.
//
// # Signals
//
// The kernel sends one INTERRUPT for the first signal that a blocked caller gets, whatever
// it is, and then waits for the reply. Not even SIGKILL frees the caller before that. So
// from the INTERRUPT on, the loop watches the caller's pending signals in /proc, and ends the
// stages of the request's context as package interrupt describes them:
//
//	SIGCHLD, SIGWINCH, SIGSTOP and the like    nothing ends
//	any other signal                           StageSignalled
//	SIGINT, SIGTERM, SIGHUP, SIGQUIT, a kill   StageTerminated
//	450 ms later, if the caller is dying or
//	the handler has called [MarkRepeatable]    StageAbandoned
//
// A handler that is still running 200 ms after StageAbandoned goes on alone, and the loop
// answers its caller with EINTR. OPEN and CREATE are never abandoned, since their handle would leak.
//
// The signals of a caller in another PID namespace cannot be seen, and any INTERRUPT may
// mean SIGKILL. So its INTERRUPT ends StageSignalled at once, and 200 ms later it counts as
// dying. It may be alive all the same, and programs repeat a call that gave EINTR, so it
// gets ECANCELED instead unless the request is repeatable.
//
// # Rules for handlers
//
// A worker reuses its context and its buffers, so a handler must keep neither once it has
// returned. The daemon must never use its own mount: if it were killed meanwhile, the thread
// would wait for a reply that only its own process could give.
package fuseloop
