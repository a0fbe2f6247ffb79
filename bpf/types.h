/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The kernel's short names for integer types. BCC's own prologue already defines them. */
#pragma once

#ifndef GILSCOPE_BCC
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
#endif
