# Each tests/fuzz/fuzz_NAME.c is one libFuzzer target, seeded from tests/fuzz/corpus/NAME/ and, if
# there is one, tests/fuzz/NAME.dict. The other C files here and in tests/unit are shared helpers.
#
# make fuzz-replay   run every target once on each of its seeds
# make fuzz          fuzz every target for FUZZ_SECONDS, two at a time; FUZZ_NAMES picks some
#
# New inputs and crashes are kept in build/fuzzer/fuzz/.

FUZZ_SECONDS ?= 300
FUZZ_NAMES ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))

.PHONY: fuzz fuzz-replay

ifneq ($(SANITIZE),fuzzer)
fuzz-replay:
	@$(MAKE) --no-print-directory SANITIZE=fuzzer $@
fuzz:
	@$(MAKE) --no-print-directory -j2 SANITIZE=fuzzer $@
else
fuzz-replay: $(FUZZ_NAMES:%=fuzz-replay-%)
fuzz: $(FUZZ_NAMES:%=fuzz-run-%)
endif

$(BUILD)/libfuzz.a: $(call objects,$(filter-out tests/fuzz/fuzz_%,$(wildcard tests/fuzz/*.c)))
	@rm -f $@
	@$(AR) rcs $@ $^

$(BUILD)/fuzz/fuzz_%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(BUILD)/libfuzz.a $(BUILD)/libunit.a $(LIBRARY)
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer

# setarch: the sanitizer's fixed shadow memory can collide with a randomised address space.
run_fuzzer = setarch -R $< -artifact_prefix=$<- -timeout=60 $(1) >$<.log 2>&1 \
	|| { tail -n 60 $<.log; exit 1; }

fuzz-replay-%: $(BUILD)/fuzz/fuzz_% FORCE
	@$(call run_fuzzer,-runs=0 tests/fuzz/corpus/$*)
	@echo "fuzz_$*: replayed $(words $(wildcard tests/fuzz/corpus/$*/*)) seeds"

fuzz-run-%: $(BUILD)/fuzz/fuzz_% FORCE
	@mkdir -p $<.corpus
	@$(call run_fuzzer,-max_total_time=$(FUZZ_SECONDS) -close_fd_mask=2 \
		$(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) $<.corpus tests/fuzz/corpus/$*)
	@echo "fuzz_$*: $$(grep DONE $<.log)"
