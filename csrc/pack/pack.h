// Turns matrices into the panels that the kernels read. The bytes do not depend on the threads.
#pragma once

#include "pack/feedback.h"
#include "pack/panel.h"

namespace unspool {

// Packs `source`, [rows][columns], padding it with zeros. A NaN or an infinity makes its row's products NaN.
// `feedback`, which may be null, serves the formats under 8 bits.
void pack(Format format, const float* source, int rows, int columns, const Feedback* feedback, uint8_t* packed);

// The columns of a row that is this many bytes long in a GGUF file.
int gguf_columns(Format format, size_t row_bytes);
// Rearranges such rows. No weight changes.
void pack_gguf(Format format, const uint8_t* source, int rows, size_t row_bytes, uint8_t* packed);

// Detects accidental damage, at about the speed of memory.
uint64_t checksum(const uint8_t* data, size_t size);

}  // namespace unspool
