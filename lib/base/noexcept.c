#include "base/noexcept.h"

#include "base/compiler.h"

TDI_NOINLINE void tdi_call_noexcept(void (*run)(void *context), void *context)
{
#ifdef __GCC_HAVE_DWARF2_CFI_ASM
    /* An undefined return address marks the outermost frame. Its usual column depends on the CPU,
     * so this names one. */
    __asm__ volatile(".cfi_return_column 0\n\t.cfi_undefined 0" ::: "memory");
#endif
    run(context);
    __asm__ volatile("" ::: "memory"); /* a tail call would drop the frame */
}
