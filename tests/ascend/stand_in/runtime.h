// What the stand-in's libraries share. "Device" memory is host memory, and a stream is a thread.
#pragma once

#include <acl/acl.h>

#include <functional>

// Work on a stream runs in order, after the call that queued it has returned.
void enqueue(aclrtStream stream, std::function<void()> work);
// Whether the stream's work goes into a graph, to run at each replay instead of now.
bool is_capturing(aclrtStream stream);
// For work that has failed. As in CANN, the stream goes on and only a synchronisation tells.
void note_failure(aclrtStream stream);
// Whether this thread may call the runtime. After aclFinalize it aborts the process.
bool has_context();
// The text of STAND_IN_CHIP, which aclrtGetSocName gives.
bool is_chip(const char* prefix);
