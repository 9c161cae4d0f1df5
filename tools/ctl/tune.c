/* `tune`: a few cores take the NIC's interrupts, one queue each, and workers get the rest. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>

#include "base/log.h"
#include "ctl/commands.h"
#include "ctl/machine.h"
#include "ctl/nic.h"
#include "ctl/setting.h"
#include "host/placement.h"
#include "host/sysfs.h"

#define CORES_PER_INTERRUPT_CORE 5

struct plan {
    struct target target;
    struct nic nic;
    cpu_set_t online, workers;
    unsigned interrupt_cpus[CPU_SETSIZE]; /* one thread of each interrupt core */
    unsigned interrupt_cores, cores;
};

/* The online threads of the core that `cpu` belongs to. */
static cpu_set_t core_of(const struct plan *plan, unsigned cpu)
{
    char text[CPULIST_TEXT_BYTES];
    cpu_set_t threads;

    sysfs_read(text, sizeof(text), CPU_DIRECTORY "/cpu%u/topology/thread_siblings_list",
               plan->target.root, cpu);
    if (!cpulist_parse(&threads, text))
        CPU_ZERO(&threads);
    CPU_SET(cpu, &threads);
    CPU_AND(&threads, &threads, &plan->online);
    return threads;
}

/* Takes up to `wanted` whole cores with a thread in `among` out of `pool`, and lists that thread.
 */
static unsigned take_cores(const struct plan *plan, cpu_set_t *pool, const cpu_set_t *among,
                           unsigned wanted, unsigned *first_threads)
{
    unsigned taken = 0;

    for (unsigned cpu = 0; cpu < CPU_SETSIZE && taken < wanted; cpu++) {
        if (!CPU_ISSET(cpu, pool) || !CPU_ISSET(cpu, among))
            continue;

        cpu_set_t threads = core_of(plan, cpu);

        CPU_AND(&threads, &threads, pool);
        CPU_XOR(pool, pool, &threads);
        first_threads[taken++] = cpu;
    }
    return taken;
}

static bool choose_cores(struct plan *plan)
{
    const struct nic *nic = &plan->nic;
    cpu_set_t near, pool = plan->online;

    plan->cores = take_cores(plan, &pool, &plan->online, CPU_SETSIZE, plan->interrupt_cpus);
    if (plan->cores < 2) {
        log_error("with one core there is none to spare for interrupts");
        return false;
    }

    unsigned wanted = (plan->cores + CORES_PER_INTERRUPT_CORE / 2) / CORES_PER_INTERRUPT_CORE;

    wanted = min_u64(wanted, nic->max_queues > 0 ? nic_queue_limit(nic) : nic->queues);
    wanted = max_u64(wanted, 1);
    if (!placement_cpus_near(&near, nic->name, nic->root))
        near = plan->online;
    plan->workers = plan->online;

    unsigned taken = take_cores(plan, &plan->workers, &near, wanted, plan->interrupt_cpus);

    plan->interrupt_cores = taken + take_cores(plan, &plan->workers, &plan->online, wanted - taken,
                                               plan->interrupt_cpus + taken);
    return true;
}

/* What differs from the plan goes into `changes`, and what it is now into `old`. */
struct difference {
    struct settings *changes, *old;
};

static void compare(struct difference difference, enum setting_kind kind, unsigned number,
                    const char *now, const char *wanted)
{
    if (strcmp(now, wanted) != 0) {
        settings_add(difference.changes, kind, number, wanted);
        settings_add(difference.old, kind, number, now);
    }
}

static void compare_services_and_queues(const struct plan *plan, struct difference difference)
{
    const struct nic *nic = &plan->nic;
    char now[16], wanted[16];

    if (machine_runs_irqbalance(nic->root))
        compare(difference, SETTING_IRQBALANCE, 0, "start", "stop");
    snprintf(now, sizeof(now), "%u", nic->queues);
    snprintf(wanted, sizeof(wanted), "%u", plan->interrupt_cores);
    if (nic->max_queues > 0)
        compare(difference,
                strcmp(nic->channel_kind, "rx") == 0 ? SETTING_RX_QUEUES : SETTING_COMBINED_QUEUES,
                0, now, wanted);
}

static void compare_files(const struct plan *plan, struct difference difference)
{
    const struct nic *nic = &plan->nic;
    char now[CPULIST_TEXT_BYTES], wanted[16];

    for (unsigned i = 0; i < nic->interrupt_count; i++) {
        struct interrupt interrupt = nic->interrupts[i];

        if (!sysfs_read(now, sizeof(now), IRQ_AFFINITY_PATH, nic->root, interrupt.number) || !*now)
            continue;
        /* Saved even if it suits the plan, since changing the queues may move it. */
        settings_add(difference.old, SETTING_IRQ, interrupt.number, now);
        snprintf(wanted, sizeof(wanted), "%u",
                 plan->interrupt_cpus[interrupt.queue % plan->interrupt_cores]);
        compare(difference, SETTING_IRQ, interrupt.number, now, wanted);
    }
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &plan->online) &&
            sysfs_read(now, sizeof(now), GOVERNOR_PATH, nic->root, cpu) && *now)
            compare(difference, SETTING_GOVERNOR, cpu, now, "performance");
    }
}

static void print_plan(const struct plan *plan)
{
    const struct nic *nic = &plan->nic;
    char list[CPULIST_TEXT_BYTES];
    cpu_set_t interrupts;

    CPU_ZERO(&interrupts);
    for (unsigned i = 0; i < plan->interrupt_cores; i++)
        CPU_SET(plan->interrupt_cpus[i], &interrupts);
    printf("Plan for %s (%s), on %u cores:\n", nic->name, nic->driver_name, plan->cores);
    printf("  interrupts  CPUs %s%s\n", cpulist_format(&interrupts, list),
           nic->interrupt_count > 0 ? "" : " (but no queue has an interrupt to move)");
    if (nic->max_queues > 0)
        printf("  queues      %u\n", plan->interrupt_cores);
    else
        printf("  queues      %u (ethtool is missing, or cannot change them)\n", nic->queues);
    printf("  workers     CPUs %s\n", cpulist_format(&plan->workers, list));
    printf("  server      keysteerd --xdp %s --cpus %s\n\n", nic->name, list);
}

static int show(const struct plan *plan)
{
    struct settings changes = {0}, old = {0};

    compare_services_and_queues(plan, (struct difference){&changes, &old});
    compare_files(plan, (struct difference){&changes, &old});
    puts(changes.count > 0 ? "--apply would run:" : "The host already matches the plan.");
    for (unsigned i = 0; i < changes.count; i++)
        setting_print(&plan->target, &changes.at[i]);
    settings_free(&changes);
    settings_free(&old);
    return EXIT_SUCCESS;
}

/* Returns how many failed. One failure does not stop the rest. */
static unsigned write_kind(const struct target *target, const struct settings *settings,
                           enum setting_kind kind)
{
    unsigned failures = 0;

    for (unsigned i = 0; i < settings->count; i++) {
        if (settings->at[i].kind == kind) {
            setting_print(target, &settings->at[i]);
            failures += !setting_write(target, &settings->at[i]);
        }
    }
    return failures;
}

/* An old value is on disk before it is changed, so that --revert can undo a run that was cut short.
 * Returns the number of failures. */
static unsigned carry_out(struct plan *plan, struct settings *saved, struct settings *changes)
{
    const struct target *target = &plan->target;
    unsigned failures = 0;

    compare_services_and_queues(plan, (struct difference){changes, saved});
    compare_files(plan, (struct difference){changes, saved});
    if (changes->count == 0)
        return 0;
    if (!settings_save(target, saved))
        return 1;
    for (enum setting_kind kind = 0; kind < SETTING_IRQ; kind++)
        failures += write_kind(target, changes, kind);

    /* New queues mean new interrupts. */
    settings_free(changes);
    if (!nic_read(&plan->nic, target->root, target->interface))
        return failures + 1;
    compare_files(plan, (struct difference){changes, saved});
    if (!settings_save(target, saved))
        return failures + 1;
    return failures + write_kind(target, changes, SETTING_IRQ) +
           write_kind(target, changes, SETTING_GOVERNOR);
}

static int apply(struct plan *plan)
{
    struct settings saved = {0}, changes = {0};
    int status = EX_DATAERR;

    if (settings_load(&plan->target, &saved)) {
        status = carry_out(plan, &saved, &changes) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
        printf("%s To undo: keysteerctl tune %s --revert\n",
               status == EXIT_SUCCESS ? "The host matches the plan." : "Not every step worked.",
               plan->target.interface);
    }
    settings_free(&saved);
    settings_free(&changes);
    return status;
}

static int restore(const struct target *target, const struct settings *saved)
{
    unsigned failures = 0;

    if (saved->count == 0) {
        printf("Nothing is saved for %s, so there is nothing to revert.\n", target->interface);
        return EXIT_SUCCESS;
    }
    /* irqbalance goes last, or it would be moving interrupts while they are put back. */
    for (enum setting_kind kind = SETTING_IRQBALANCE + 1; kind < SETTING_KINDS; kind++)
        failures += write_kind(target, saved, kind);
    failures += write_kind(target, saved, SETTING_IRQBALANCE);
    if (failures > 0) {
        puts("Not every step worked. The old values stay saved for another try.");
        return EXIT_FAILURE;
    }
    puts("The old values are back.");
    return settings_forget(target) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int revert(const struct target *target)
{
    struct settings saved = {0};
    int status = settings_load(target, &saved) ? restore(target, &saved) : EX_DATAERR;

    settings_free(&saved);
    return status;
}

int command_tune(const struct request *request)
{
    struct plan plan = {.target = {request->root, request->operand}};

    if (request->revert)
        return nic_name_is_valid(request->operand) ? revert(&plan.target) : EX_USAGE;
    if (!nic_read(&plan.nic, request->root, request->operand))
        return EX_USAGE;
    if (!machine_online_cpus(request->root, &plan.online) || !choose_cores(&plan))
        return EXIT_FAILURE;
    print_plan(&plan);
    return request->apply ? apply(&plan) : show(&plan);
}
