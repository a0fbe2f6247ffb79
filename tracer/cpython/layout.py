"""Where a CPython build keeps what gilscope reads. Offsets are in bytes, and ABSENT where it has none."""

from __future__ import annotations

from dataclasses import dataclass

ABSENT = -1


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The offsets of one build. The probes take those that `struct layout` in bpf/gilscope.h names."""

    runtime_finalizing: int
    runtime_gil: int  # the struct, to 3.11
    runtime_tss_key: int  # the gilstate key's int, to 3.14
    interp_gil_pointer: int  # ceval.gil, from 3.12
    interp_own_gil: int  # the embedded _gil, from 3.12
    gil_cond: int

    tstate_interp: int
    tstate_frame: int  # frame, cframe or current_frame
    cframe_frame: int  # on 3.11 and 3.12
    tstate_thread_id: int
    tstate_section: int  # free-threaded only
    tstate_context_version: int  # context_ver, which counts each entry to and exit from a Context
    tstate_stack_top: int  # datastack_top, from 3.11

    frame_previous: int
    frame_code: int
    frame_instruction: int  # a pointer where code_bytecode is present, else the int f_lasti
    frame_is_entry: int  # 3.11
    frame_owner: int  # from 3.12
    frame_tlbc: int
    frame_locals: int

    code_name: int  # co_name
    code_qualname: int  # co_qualname, or co_name again
    code_file: int
    code_first_line: int
    code_line_table: int
    code_bytecode: int
    code_tlbc: int

    object_type: int
    var_size: int  # ob_size of bytes and tuples
    bytes_data: int
    tuple_items: int
    str_length: int
    str_state: int
    str_kind_shift: int  # in the 32 bits of state: kind (3 bits), then compact, then ascii
    str_ascii_data: int
    str_compact_data: int

    # An instance's attributes, for a Thread's name.
    type_dict_offset: int  # tp_dictoffset, to 3.10
    type_cached_keys: int  # ht_cached_keys, from 3.11
    object_dict_before: int  # from 3.11, how far before the object its dict lies; on 3.12 an odd word
    # there is the address of the values, less one
    object_values_before: int  # 3.11: how far before the object the pointer to its values lies
    object_inline_values: int  # from 3.13
    values_items: int
    dict_keys: int
    dict_values: int
    keys_size: int  # dk_size, to 3.10, where entries are (hash, key, value)
    keys_log2_index_bytes: int  # from 3.11, where entries are (key, value)
    keys_indices: int

    lock_semaphore: int  # Lock's pointer to its sem_t
    lock_mutex: int  # or its PyMutex
    rlock_semaphore: int
    rlock_mutex: int
    rlock_owner: int  # a pthread_t
    rlock_count: int  # the count with a semaphore; the level, which is one less, with a mutex

    # The rest is read from Python only.
    runtime_interpreters: int  # the head of their list
    interp_next: int
    interp_threads: int
    interp_modules: int
    tstate_next: int
    tstate_native_id: int  # from 3.11

    tstate_state: int  # free-threaded only: detached, attached or suspended
    interp_world: int  # free-threaded only: its stop-the-world state

    frame_globals: int
    frame_values: int  # to 3.10: f_valuestack
    frame_block_count: int  # to 3.10: f_iblock
    frame_blocks: int  # to 3.10: f_blockstack
    code_locals_count: int  # from 3.11: co_nlocalsplus, the slots before the value stack
    code_local_names: int  # co_varnames, and from 3.11 co_localsplusnames
    code_stack_size: int
    code_handlers: int  # from 3.11: co_exceptiontable

    type_name: int
    type_base: int
    type_flags: int
    keys_kind: int  # from 3.11; 0 where entries still have a hash
    keys_count: int  # dk_nentries
    int_digits: int
    module_dict: int
    function_method: int  # a built-in function's m_ml
    function_self: int
    descriptor_method: int  # a method descriptor's d_method

    buffered_lock: int  # a buffered file's PyThread_type_lock
    buffered_owner: int  # a pthread_t
