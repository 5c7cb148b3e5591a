// What the stand-in exports beside the driver's own functions.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

// Runs all that was queued and never waited for.
void stand_in_finish_all();
// That many more copies, launches and recordings of events succeed, and then one fails.
void stand_in_fail_after(std::int64_t calls);
// While it is set, no work runs.
void stand_in_freeze(bool frozen);
// The calls so far of one function, by its name in cuda.h without a revision; or with "", of all.
std::int64_t stand_in_calls(const char* function);
// The CPU time that all threads have spent within those calls.
std::int64_t stand_in_cpu_ns();
// While it is set, that function fails as not supported.
void stand_in_forbid(const char* function, bool forbidden);
// As a network card copies: at once, and into or out of any memory.
void stand_in_card_copy(void* dst, const void* src, std::size_t bytes);
}
