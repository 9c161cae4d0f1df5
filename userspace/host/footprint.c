#include "host/footprint.h"

#include <link.h>
#include <malloc.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/base.h"

static bool serves_no_request(const char *path)
{
    static const char *const names[] = {"/libhwloc.", "/libudev.", "/libm.",
                                        "/libbpf.",   "/libelf.",  "/libz."};

    for (size_t i = 0; i < ARRAY_LENGTH(names); i++) {
        if (strstr(path, names[i]))
            return true;
    }
    return false;
}

/* Only whole pages of read-only segments, which hold nothing that the file does not. */
static int shed_library(struct dl_phdr_info *library, size_t size, void *context)
{
    uintptr_t page_mask = (uintptr_t)getpagesize() - 1;

    (void)size, (void)context;
    if (!serves_no_request(library->dlpi_name))
        return 0;
    for (unsigned i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t address = library->dlpi_addr + segment->p_vaddr;
        uintptr_t start = (address + page_mask) & ~page_mask;
        uintptr_t end = (address + segment->p_filesz) & ~page_mask;

        if (segment->p_type == PT_LOAD && !(segment->p_flags & PF_W) && start < end)
            madvise((void *)start, end - start, MADV_DONTNEED);
    }
    return 0;
}

void footprint_shed(void)
{
    malloc_trim(0);
    dl_iterate_phdr(shed_library, NULL);
}
