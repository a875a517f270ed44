// Unicode's properties, as Python's `tokenizers` sees them.
//
// That library's tables are of several ages, and a model was trained on the ids that they give. So
// each function here treats a character as unassigned if it is newer than the library's table.
#pragma once

#include <string>
#include <string_view>

namespace torchd::tokenizer {

// REQUIRES: `text` is valid UTF-8.
std::u32string FromUtf8(std::string_view text);
void AppendUtf8(char32_t code, std::string& text);

bool IsSpace(char32_t code);
bool IsNumber(char32_t code);
// What \w matches.
bool IsWordCharacter(char32_t code);
// Includes all of ASCII's symbols.
bool IsPunctuation(char32_t code);
// Controls, format characters and characters for private use.
bool IsControl(char32_t code);
bool IsNonSpacingMark(char32_t code);
bool IsMark(char32_t code);
// The ideographs that BERT treats as words.
bool IsIdeograph(char32_t code);

char32_t ToLower(char32_t code);

// The full decomposition; empty if there is none.
std::u32string Decomposition(char32_t code, bool for_compatibility);
int CombiningClass(char32_t code);
// 0 if the two do not compose.
char32_t Composition(char32_t first, char32_t second);

}  // namespace torchd::tokenizer
