#include "ctl/setting.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "ctl/machine.h"
#include "host/sysfs.h"

/* Under /run, because a reboot undoes the tuning and renumbers the interrupts. */
#define STATE_DIRECTORY "%s/run/keysteerctl"
#define STATE_PATH STATE_DIRECTORY "/%s.tune"
#define STATE_HEADER "keysteerctl-tune 1\n"
#define MAX_WORDS 6

static const char *const kind_names[SETTING_KINDS] = {"irqbalance", "combined", "rx", "irq",
                                                      "governor"};

void settings_add(struct settings *settings, enum setting_kind kind, unsigned number,
                  const char *value)
{
    for (unsigned i = 0; i < settings->count; i++) {
        if (settings->at[i].kind == kind && settings->at[i].number == number)
            return;
    }
    settings->at = reallocate(settings->at, (settings->count + 1) * sizeof(*settings->at));

    struct setting *added = &settings->at[settings->count++];

    *added = (struct setting){.kind = kind, .number = number};
    snprintf(added->value, sizeof(added->value), "%s", value);
}

void settings_free(struct settings *settings)
{
    free(settings->at);
    *settings = (struct settings){0};
}

/* False for a setting that is a file. */
static bool command_for(const struct target *target, const struct setting *setting,
                        const char *words[MAX_WORDS])
{
    const char *service[MAX_WORDS] = {"systemctl", setting->value, "irqbalance"};
    const char *queues[MAX_WORDS] = {"ethtool", "-L", target->interface, kind_names[setting->kind],
                                     setting->value};

    memcpy(words, setting->kind == SETTING_IRQBALANCE ? service : queues, sizeof(service));
    return setting->kind != SETTING_IRQ && setting->kind != SETTING_GOVERNOR;
}

static const char *path_for(const char *root, const struct setting *setting, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, setting->kind == SETTING_IRQ ? IRQ_AFFINITY_PATH : GOVERNOR_PATH, root,
             setting->number);
    return path;
}

void setting_print(const struct target *target, const struct setting *setting)
{
    const char *words[MAX_WORDS];
    char path[PATH_MAX];

    if (!command_for(target, setting, words)) {
        printf("  echo %s > %s\n", setting->value, path_for(target->root, setting, path));
        return;
    }
    for (const char **word = words; *word; word++)
        printf(word == words ? "  %s" : " %s", *word);
    putchar('\n');
}

static bool write_file(const char *path, const char *value)
{
    char text[CPULIST_TEXT_BYTES + 1];

    /* The kernel refuses any write to an interrupt that it manages, even of the same value. */
    if (!sysfs_exists("%s", path) ||
        (sysfs_read(text, sizeof(text), "%s", path) && strcmp(text, value) == 0))
        return true;

    int length = snprintf(text, sizeof(text), "%s\n", value);
    int fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);
    bool written = fd >= 0 && write(fd, text, length) == length;

    if (!written)
        log_error("cannot write %s to %s: %m", value, path);
    if (fd >= 0)
        close(fd);
    return written;
}

bool setting_write(const struct target *target, const struct setting *setting)
{
    const char *words[MAX_WORDS];
    char text[PATH_MAX];

    if (!command_for(target, setting, words))
        return write_file(path_for(target->root, setting, text), setting->value);
    if (machine_run(target->root, words, text, sizeof(text)) == 0)
        return true;
    log_error("%s failed: %s", words[0], text);
    return false;
}

/* A line is "KIND NUMBER VALUE". */
static bool parse_line(struct settings *saved, char *line)
{
    const char *name = strsep(&line, " "), *digits = strsep(&line, " ");
    const char *value = strsep(&line, "\n");
    unsigned kind = 0;
    char *end;

    while (kind < SETTING_KINDS && strcmp(kind_names[kind], name) != 0)
        kind++;
    if (kind == SETTING_KINDS || !line || *value == '\0' || *value == '-')
        return false;
    if (kind == SETTING_IRQBALANCE && strcmp(value, "start") != 0)
        return false;
    settings_add(saved, kind, strtoul(digits, &end, 10), value);
    return end != digits && *end == '\0';
}

bool settings_load(const struct target *target, struct settings *saved)
{
    char path[PATH_MAX], line[CPULIST_TEXT_BYTES + 64];

    snprintf(path, sizeof(path), STATE_PATH, target->root, target->interface);

    FILE *file = fopen(path, "re");

    if (!file) {
        if (errno != ENOENT)
            log_error("cannot read %s: %m", path);
        return errno == ENOENT;
    }

    bool good = fgets(line, sizeof(line), file) && strcmp(line, STATE_HEADER) == 0;

    while (good && fgets(line, sizeof(line), file))
        good = parse_line(saved, line);
    fclose(file);
    if (!good)
        log_error("%s is damaged, or from another version of keysteerctl; nothing was changed",
                  path);
    return good;
}

bool settings_save(const struct target *target, const struct settings *saved)
{
    char path[PATH_MAX], draft[PATH_MAX];

    snprintf(path, sizeof(path), "%s/run", target->root);
    mkdir(path, 0755);
    snprintf(path, sizeof(path), STATE_DIRECTORY, target->root);
    mkdir(path, 0755);
    snprintf(path, sizeof(path), STATE_PATH, target->root, target->interface);
    snprintf(draft, sizeof(draft), STATE_PATH ".new", target->root, target->interface);

    FILE *file = fopen(draft, "we");

    if (file) {
        fputs(STATE_HEADER, file);
        for (unsigned i = 0; i < saved->count; i++)
            fprintf(file, "%s %u %s\n", kind_names[saved->at[i].kind], saved->at[i].number,
                    saved->at[i].value);

        bool complete = !ferror(file);

        if (fclose(file) == 0 && complete && rename(draft, path) == 0)
            return true;
    }
    log_error("cannot save the old values in %s: %m%s", path, geteuid() ? "; try sudo" : "");
    return false;
}

bool settings_forget(const struct target *target)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), STATE_PATH, target->root, target->interface);
    if (unlink(path) == 0)
        return true;
    log_error("cannot remove %s: %m", path);
    return false;
}
