/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A send WQE, as the device reads it. */
#ifndef WQE_H
#define WQE_H

#include "rig.h"

/* The immediate data of every request that has any. */
#define IMM 0xc1c2c3c4

enum { HAS_IMM = 0x10, INLINE = 0x20, IS_HEADER = 0x80, FIRST_LAST_SIGNALLED = 0x1c };

struct buffer {
	uint32_t length, key;
	uint64_t address;
};

struct wqe {
	uint16_t req_id;
	uint8_t kind, flags;
	uint16_t dest_qp, length;
	uint32_t imm;
	uint16_t ah, hints;
	uint32_t qkey;
	uint8_t reserved[6], req_id_high[6];
	union {
		struct buffer sges[2];
		uint8_t data[96];
		struct {
			struct buffer remote;
			union {
				struct buffer local;
				uint8_t write_data[80];
			};
		};
	};
};

/* A WQE to the rig's peer, without its id, its flags and its data. */
static inline struct wqe wqe_for_peer(struct rig *rig, uint8_t kind, uint16_t length)
{
	struct wqe wqe;

	memset(&wqe, 0, sizeof(wqe));
	wqe.kind = IS_HEADER | kind;
	wqe.dest_qp = rig->peer;
	wqe.length = length;
	wqe.imm = kind & HAS_IMM ? IMM : 0;
	wqe.ah = ah_number(rig->ah);
	wqe.qkey = TEST_QKEY;
	return wqe;
}

#endif
