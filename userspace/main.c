#include <stdlib.h>

#include "base/log.h"
#include "server/server.h"

int main(int argc, char **argv)
{
    static struct options options;
    int status = options_parse(&options, argc, argv);

    if (status < 0) {
        log_set_verbosity(options.verbosity);
        status = server_run(&options);
    }
    options_free(&options);
    return status;
}
