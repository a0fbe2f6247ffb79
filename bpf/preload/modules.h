/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Tells the recorder of each library before a stack passes through it, since the process may be dead by the time
 * that stack is named. The loader's list is read without its lock, and so only through the kernel.
 */
#pragma once

#include "reads.h"
#include "rings.h"
#include "state.h"
#include "tables.h"

#define MAX_MODULES 8192
#define MAX_SEGMENTS 32

static struct {
	u64 first; /* the program's struct link_map */
	u64 last; /* the last that was reported, or 0 to go through them all again */
	u64 last_dynamic; /* its l_ld, which shows whether that memory is still the same library's */
	u64 program_headers;
} modules;

/* Sends a note for each piece of a module's code, and returns whether there was room. */
static int report_module(struct link_map *map, int is_program)
{
	u64 start = is_program ? page_of(modules.program_headers) : map->l_addr;
	Elf64_Ehdr file;
	Elf64_Phdr segment;

	if (read_slowly(&file, sizeof(file), start) || memcmp(file.e_ident, ELFMAG, SELFMAG))
		return 1;
	for (int i = 0; i < file.e_phnum && i < MAX_SEGMENTS; i++) {
		struct note *note;

		read_slowly(&segment, sizeof(segment), start + file.e_phoff + i * sizeof(segment));
		if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_X))
			continue;
		note = begin_note(WHAT_MAPPING, 0);
		if (!note)
			return 0;
		note->address = (map->l_addr + segment.p_vaddr) & -getpagesize();
		note->length = map->l_addr + segment.p_vaddr + segment.p_filesz - note->address;
		note->offset = segment.p_offset & -getpagesize();
		if (is_program)
			system_call(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", note->path, sizeof(note->path) - 1);
		else
			bpf_probe_read_user_str(note->path, sizeof(note->path), (u64)map->l_name);
		end_note();
	}
	return 1;
}

static void report_new_modules(void)
{
	struct link_map map;
	u64 node = load_acquire(modules.last);

	if (node && copy_safely(&map, sizeof(map), node) && (u64)map.l_ld == modules.last_dynamic)
		node = (u64)map.l_next;
	else
		node = modules.first;
	for (int i = 0; i < MAX_MODULES && node && copy_safely(&map, sizeof(map), node); i++) {
		u64 key = mix_hash(mix_hash(mix_hash(process.image, node), (u64)map.l_ld), (u64)map.l_name);
		struct seen once = { .count = 1 };

		if (!lookup_seen(&key)) {
			if (!report_module(&map, node == modules.first))
				return;
			update_seen(&key, &once);
		}
		modules.last_dynamic = (u64)map.l_ld;
		store_release(modules.last, node);
		node = (u64)map.l_next;
	}
}
