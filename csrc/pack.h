// Turns float matrices into the panels that the kernels read, and back. The bytes do not depend on the CPU.
#pragma once

#include <string>

#include "kernels/api.h"

namespace unspool {

Format format_named(const std::string& name);
inline bool quantised(Format format) { return format != Format::kFloat32 && format != Format::kBfloat16; }
size_t panel_bytes(Format format, int columns);
size_t packed_bytes(Format format, int rows, int columns);

// Packs `source`, [rows][columns], padding it with zeros. A NaN or an infinity makes its row's products NaN.
void pack(Format format, const float* source, int rows, int columns, uint8_t* packed);
// Writes the weights that a row stands for, from one column to before another. Both are multiples of kGroup.
void unpack_row(const Matrix& matrix, int row, int begin, int end, float* output);

// Detects accidental damage, at about the speed of memory.
uint64_t checksum(const uint8_t* data, size_t size);

}  // namespace unspool
