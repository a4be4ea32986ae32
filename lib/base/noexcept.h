/* Calling the application's code where a C++ exception must not get out. */
#ifndef TDI_BASE_NOEXCEPT_H
#define TDI_BASE_NOEXCEPT_H

/* To an unwinder the stack ends here, as it does at the start of a thread. An exception that `run`
 * lets out therefore finds no handler, and std::terminate() is called before anything unwinds. */
void tdi_call_noexcept(void (*run)(void *context), void *context);

#endif
