#include "engine/upload.h"

void upload_begin(struct exchange *exchange)
{
    struct buffer *input = &exchange->input;
    size_t rest = buffer_length(input) - exchange->parsed_bytes;

    /* The command points into its header, so only that stays in the input. */
    buffer_append(&exchange->backlog, buffer_bytes(input) + exchange->parsed_bytes, rest);
    input->end -= rest;
    exchange->upload = (struct upload){
        .missing_bytes = exchange->commands[0].value.length,
        .active = true,
    };
}

void upload_release(struct lane *lane, struct upload *upload)
{
    if (upload->chain)
        chain_release(lane->executor.store, upload->chain);
    if (upload->admitted_bytes > 0)
        transit_release(lane->executor.transit, upload->admitted_bytes);
    upload->chain = NULL;
    upload->admitted_bytes = 0;
}

static bool admit(struct lane *lane, struct exchange *exchange, struct command *command)
{
    struct upload *upload = &exchange->upload;

    if (upload->admitted_bytes > 0 || command->upload_failed)
        return true;
    if (!transit_admit(lane->executor.transit, command->value.length,
                       exchange_claim(lane, exchange, command, TRANSIT_UPLOAD))) {
        command->ticket = command->ticket ?: transit_take_ticket(lane->executor.transit);
        return false;
    }
    upload->admitted_bytes = command->value.length;
    return true;
}

enum session_status upload_advance(struct lane *lane, struct exchange *exchange)
{
    struct upload *upload = &exchange->upload;
    struct command *command = &exchange->commands[0];
    struct buffer *backlog = &exchange->backlog;
    size_t offered = min_u64(buffer_length(backlog), upload->missing_bytes);

    if (offered > 0) {
        enum store_status status = STORE_OK;
        size_t taken = offered;

        if (!admit(lane, exchange, command))
            return SESSION_DEFERRED;
        if (!command->upload_failed)
            status = chain_append(lane->executor.store, &upload->chain, buffer_bytes(backlog),
                                  offered, &taken);
        if (status == STORE_NO_MEMORY) {
            upload_release(lane, upload);
            command->upload_failed = true;
            taken = offered;
        }
        buffer_consume(backlog, taken);
        upload->missing_bytes -= taken;
        if (taken > 0)
            exchange->retries = 0;
        if (taken < offered)
            return SESSION_DEFERRED;
    }

    unsigned trailer_bytes = parser_upload_trailer_bytes(command);

    if (upload->missing_bytes == 0 && buffer_length(backlog) >= trailer_bytes) {
        command->chain = upload->chain;
        parser_finish_upload(command, buffer_bytes(backlog));
        buffer_consume(backlog, trailer_bytes);
        upload->active = false;
    }
    return SESSION_IDLE;
}
