/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds and changes what a loaded module exports, and what its own references have been bound to. */
#pragma once

#include "state.h"

#if defined(GILSCOPE_x86_64)
#define RELOCATION(name) R_X86_64_##name
#else
#define RELOCATION(name) R_AARCH64_##name
#endif

typedef struct dl_phdr_info module_info;

/* Returns the last segment of this type that has `address`, or 0. */
static const Elf64_Phdr *segment_at(module_info *module, u32 type, u64 address)
{
	for (const Elf64_Phdr *each = module->dlpi_phdr + module->dlpi_phnum; each-- > module->dlpi_phdr;)
		if (each->p_type == type && address - module->dlpi_addr - each->p_vaddr < each->p_memsz)
			return each;
	return 0;
}

/* Returns a value from a module's dynamic section, or 0. */
static u64 dynamic_value(module_info *module, s64 tag)
{
	for (const Elf64_Phdr *each = module->dlpi_phdr; each < module->dlpi_phdr + module->dlpi_phnum; each++) {
		if (each->p_type != PT_DYNAMIC)
			continue;
		for (Elf64_Dyn *entry = (void *)(module->dlpi_addr + each->p_vaddr); entry->d_tag; entry++)
			if (entry->d_tag == tag)
				return entry->d_un.d_val;
	}
	return 0;
}

/* The same for the address of a table, which the loader relocates only if the section is writable. */
static void *dynamic_table(module_info *module, s64 tag)
{
	u64 value = dynamic_value(module, tag);

	return (void *)(!value || segment_at(module, PT_LOAD, value) ? value : module->dlpi_addr + value);
}

/* Returns the next version of a function that a module exports, or 0. `previous` is 0 at first. */
static Elf64_Sym *next_export(module_info *module, const char *name, Elf64_Sym *previous)
{
	struct {
		u32 buckets, first_symbol, filter_words, filter_shift;
		u64 filter[];
	} *table = dynamic_table(module, DT_GNU_HASH);
	Elf64_Sym *symbols = dynamic_table(module, DT_SYMTAB);
	const char *names = dynamic_table(module, DT_STRTAB);
	u32 hash = 5381, *buckets, *chain, index;

	if (!table || !table->buckets)
		return 0;
	for (const char *letter = name; *letter; letter++)
		hash = hash * 33 + *letter;
	buckets = (u32 *)(table->filter + table->filter_words);
	chain = buckets + table->buckets - table->first_symbol; /* The low bit of an entry ends its chain. */
	for (index = buckets[hash % table->buckets]; index; index = chain[index] & 1 ? 0 : index + 1) {
		Elf64_Sym *symbol = &symbols[index];

		if (symbol > previous && symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
		    !strcmp(names + symbol->st_name, name))
			return symbol;
	}
	return 0;
}

/* Returns the address of a function that a module exports, or 0. */
static u64 exported_address(module_info *module, const char *name)
{
	Elf64_Sym *symbol = next_export(module, name, 0);

	return symbol ? module->dlpi_addr + symbol->st_value : 0;
}

/* Changes a word of a module that has been relocated, even a read-only one. Returns whether it could. */
static int overwrite(module_info *module, u64 *place, u64 value)
{
	u64 page = (u64)place & -(u64)getpagesize();
	const Elf64_Phdr *segment = segment_at(module, PT_LOAD, (u64)place);
	int protection;

	if (!segment)
		return 0;
	protection = PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0);
	/* The loader has made a page read-only if the RELRO segment reaches its end. */
	if (segment->p_flags & PF_W && !segment_at(module, PT_GNU_RELRO, page + getpagesize() - 1))
		protection |= PROT_WRITE;
	if (system_call(SYS_mprotect, page, 1, protection | PROT_WRITE))
		return 0;
	store_release(*place, value);
	system_call(SYS_mprotect, page, 1, protection);
	return 1;
}

/* Makes a module's symbol mean `replacement` in every later lookup. Returns whether it could. */
static int redirect(module_info *module, Elf64_Sym *symbol, u64 replacement)
{
	return overwrite(module, (u64 *)&symbol->st_value, replacement - module->dlpi_addr);
}

/* Binds a module's references to the function at `old` to `new`. Returns whether it could. */
static int rebind(module_info *module, u64 old, u64 new)
{
	Elf64_Rela *data = dynamic_table(module, DT_RELA), *calls = dynamic_table(module, DT_JMPREL);
	struct { Elf64_Rela *start, *end; } tables[] = {
		{ data + dynamic_value(module, DT_RELACOUNT), data + dynamic_value(module, DT_RELASZ) / sizeof(*data) },
		{ calls, calls + dynamic_value(module, DT_PLTRELSZ) / sizeof(*calls) },
	};
	int is_done = 1;

	for (int i = 0; i < 2; i++) {
		for (Elf64_Rela *each = tables[i].start; each < tables[i].end; each++) {
			u64 *slot = (u64 *)(module->dlpi_addr + each->r_offset), type = ELF64_R_TYPE(each->r_info);

			if ((type == RELOCATION(JUMP_SLOT) || type == RELOCATION(GLOB_DAT)) && *slot == old)
				is_done &= overwrite(module, slot, new);
		}
	}
	return is_done;
}
