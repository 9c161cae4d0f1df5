/* One thing about the host that `tune` can change, and the file that remembers what it was. */
#pragma once
#include "host/cpulist.h"

/* In the order of applying. Queues come before interrupts, because changing them makes drivers
 * allocate and place their interrupts afresh. */
enum setting_kind {
    SETTING_IRQBALANCE, /* "start" or "stop" */
    SETTING_COMBINED_QUEUES,
    SETTING_RX_QUEUES,
    SETTING_IRQ,      /* `number` is the interrupt, and the value a list of CPUs */
    SETTING_GOVERNOR, /* `number` is the CPU */
    SETTING_KINDS,
};

struct setting {
    enum setting_kind kind;
    unsigned number;
    char value[CPULIST_TEXT_BYTES];
};

/* All zeroes is an empty list. */
struct settings {
    struct setting *at;
    unsigned count;
};

struct target {
    const char *root, *interface;
};

/* Does nothing if the list has that setting, so the oldest value is the one that stays. */
void settings_add(struct settings *settings, enum setting_kind kind, unsigned number,
                  const char *value);
void settings_free(struct settings *settings);

/* Prints the shell command that has the same effect. */
void setting_print(const struct target *target, const struct setting *setting);
/* False after saying why. A setting that no longer exists counts as written. */
bool setting_write(const struct target *target, const struct setting *setting);

/* These return false after saying why. Loading a missing file gives an empty list. */
bool settings_load(const struct target *target, struct settings *saved);
bool settings_save(const struct target *target, const struct settings *saved);
bool settings_forget(const struct target *target);
