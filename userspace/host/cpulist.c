#include "host/cpulist.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

static bool take_cpu(const char **text, unsigned long *cpu)
{
    char *end;

    if (!isdigit((unsigned char)**text))
        return false;
    *cpu = strtoul(*text, &end, 10);
    *text = end;
    return *cpu < CPU_SETSIZE;
}

bool cpulist_parse(cpu_set_t *cpus, const char *text)
{
    CPU_ZERO(cpus);
    for (;; text++) {
        unsigned long first, last;

        if (!take_cpu(&text, &first))
            return false;
        last = first;
        if (*text == '-') {
            text++;
            if (!take_cpu(&text, &last) || last < first)
                return false;
        }
        for (unsigned long cpu = first; cpu <= last; cpu++)
            CPU_SET(cpu, cpus);
        if (*text != ',')
            return *text == '\0';
    }
}

const char *cpulist_format(const cpu_set_t *cpus, char text[CPULIST_TEXT_BYTES])
{
    int length = 0;

    text[0] = '\0';
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, cpus))
            continue;

        int first = cpu;

        while (cpu + 1 < CPU_SETSIZE && CPU_ISSET(cpu + 1, cpus))
            cpu++;
        length += sprintf(text + length, length ? ",%d" : "%d", first);
        if (cpu > first)
            length += sprintf(text + length, "-%d", cpu);
    }
    return text;
}
