#include "text.h"

// The assembler takes in a megabyte at once, where the compiler would need seconds for an array.
asm(".pushsection .rodata\n"
    ".globl lm_own_text\n"
    "lm_own_text: .incbin \"" OWN_TEXT
    "\"\n"
    ".byte 0\n"
    ".popsection");
extern "C" const char lm_own_text[];  // NOLINT(modernize-avoid-c-arrays)

std::string lm::own_text() { return lm_own_text; }
