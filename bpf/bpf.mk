# The BPF object is embedded in the server as a libbpf skeleton, so running it needs no compiler.
BPF_OBJECT := $(BUILD)/generated/keysteer.bpf.o
BPF_SKELETON := $(BUILD)/generated/keysteer.skel.h
# v3 has the fetching atomics. The BPF target does not look for <asm/types.h> where Debian has it.
BPF_FLAGS = -target bpf -mcpu=v3 -std=gnu11 -O2 -g -Wall $(if $(WERROR),-Werror) -Iinclude \
	-idirafter /usr/include/$(shell uname -m)-linux-gnu

$(BPF_OBJECT): bpf/keysteer.bpf.c $(wildcard bpf/*.h include/*.h) bpf/bpf.mk
	@mkdir -p $(@D)
	@echo "  BPF $<"
	@$(CLANG) $(BPF_FLAGS) -c $< -o $@.full
	@$(BPFTOOL) gen object $@ $@.full # keeps BTF, drops DWARF

# clang-tidy cannot see that libbpf frees what the skeleton allocates.
$(BPF_SKELETON): $(BPF_OBJECT)
	@{ echo '// NOLINTBEGIN' && $(BPFTOOL) gen skeleton $< name keysteer_bpf && echo '// NOLINTEND'; } >$@

$(call objects,userspace/steer/steer.c): $(BPF_SKELETON)
