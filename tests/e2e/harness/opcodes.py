"""The binary protocol's opcodes, and the extras that go with them."""

import struct

GET, SET, ADD, REPLACE, DELETE, INCR, DECR, QUIT, FLUSH, GETQ, NOOP, VERSION = range(0x0C)
GETK, GETKQ, APPEND, PREPEND, STAT, SETQ, ADDQ, REPLACEQ, DELETEQ, INCRQ = range(0x0C, 0x16)
DECRQ, QUITQ, FLUSHQ, APPENDQ, PREPENDQ, VERBOSITY, TOUCH, GAT, GATQ = range(0x16, 0x1F)
SASL_LIST, SASL_AUTH, SASL_STEP, GATK, GATKQ = range(0x20, 0x25)

NEVER_CREATE = 0xFFFFFFFF


def word(number):
    return struct.pack(">I", number)


def store_extras(flags=0, exptime=0):
    return struct.pack(">II", flags, exptime)


def count_extras(delta, initial=0, exptime=0):
    return struct.pack(">QQI", delta, initial, exptime)
