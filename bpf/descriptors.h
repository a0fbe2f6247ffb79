/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells what sorts of file a system call waits on. By the time the recorder could look, they may be closed. */
#pragma once

#include "cpu.h"
#include "gilscope.h"
#include "helpers.h"
#include "memory.h"

#define MAX_POLLED 8 /* descriptors of a poll that are looked at */
#define MAX_SELECTED 32 /* Of a select, those with numbers below this are. */
#define POLLFD_BYTES 8
#define FILE_TYPE_SHIFT 12 /* in st_mode */
#define FILE_TYPE_SOCKET 12
#define SOCKET_LISTENS 10 /* the kernel's TCP_LISTEN, which Unix sockets use too */

/* Returns 1 if two small numbers are equal, and otherwise 0, without a branch. */
static __always_inline u64 are_equal(u64 a, u64 b)
{
	return sign_bit((a ^ b) - 1);
}

/* Returns the bits of a capture's `files` for one descriptor of the current process, or 0 if it is not open. */
static __always_inline u32 file_bits(struct settings *settings, u32 descriptor)
{
	u64 files = read_kernel_u64(bpf_get_current_task() + settings->task_files);
	u64 table = read_kernel_u64(files + settings->files_table);
	u64 is_open = sign_bit((u64)descriptor - read_kernel_u32(table + settings->table_size));
	u64 file = read_kernel_u64(read_kernel_u64(table + settings->table_files) + (u64)WORD_BYTES * descriptor);
	u64 type = (u16)read_kernel_u32(read_kernel_u64(file + settings->file_inode) + settings->inode_mode) >> FILE_TYPE_SHIFT;
	u64 sock = read_kernel_u64(read_kernel_u64(file + settings->file_private) + settings->socket_sock);
	u64 state = (u8)read_kernel_u32(sock + settings->sock_state);

	return is_open * (1 << type | are_equal(type, FILE_TYPE_SOCKET) * are_equal(state, SOCKET_LISTENS) * FILE_LISTENS);
}

/* Sets a capture's `files` from its system call. A call that takes no descriptor gives bits that mean nothing. */
static __always_inline void describe_files(struct settings *settings, struct capture *capture)
{
	capture->files = 0;
	if (capture->call == SYS_POLL || capture->call == SYS_PPOLL) {
#pragma nounroll
		for (u64 i = 0; i < MAX_POLLED && i < capture->arguments[1]; i++)
			capture->files |= file_bits(settings, read_u32(capture->arguments[0] + POLLFD_BYTES * i));
	} else if (capture->call == SYS_SELECT || capture->call == SYS_PSELECT) {
#pragma nounroll
		for (u64 i = 0; i < MAX_SELECTED && i < capture->arguments[0]; i++)
			capture->files |= (read_u32(capture->arguments[1]) >> i & 1) * file_bits(settings, i);
	} else {
		capture->files = file_bits(settings, capture->arguments[0]);
	}
	barrier();
}
