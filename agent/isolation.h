#pragma once

namespace ndtrace {

// The only way to run code at exit: see isolation.cc.
void RunAtExit(void (*function)(void*), void* argument);

}  // namespace ndtrace
