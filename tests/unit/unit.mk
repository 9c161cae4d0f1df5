# Each tests/unit/test_NAME.c is one cmocka program. The other C files here are shared helpers.
UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(wildcard tests/unit/test_*.c))
UNIT_HELPERS := $(BUILD)/libunit.a

$(UNIT_HELPERS): $(call objects,$(filter-out tests/unit/test_%,$(wildcard tests/unit/*.c)))
	@rm -f $@
	@$(AR) rcs $@ $^

$(BUILD)/tests/test_%: $(BUILD)/obj/tests/unit/test_%.o $(UNIT_HELPERS) $(LIBRARY)
	@mkdir -p $(@D)
	$(LINK) -lcmocka
