#include "core/format/floats.h"

#include <cmath>
#include <cstring>

#include "core/tensor/convert.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

class NarrowFloatTest : public testing::TestWithParam<DType> {};

TEST_P(NarrowFloatTest, EveryCodeMeansWhatItDoesToLibTorch) {
  const DType dtype = GetParam();
  const size_t size = BitWidth(dtype) / 8;
  const int64_t count = int64_t{1} << BitWidth(dtype);
  Array codes{{dtype, {count}}, std::string(count * size, '\0')};
  for (int64_t code = 0; code < count; ++code) std::memcpy(&codes.data[code * size], &code, size);
  const at::Tensor values = ToTensor(codes).value().to(at::kFloat);

  for (int64_t code = 0; code < count; ++code) {
    const double value = values.const_data_ptr<float>()[code];
    ASSERT_THAT(DecodeFloat(dtype, code), testing::NanSensitiveDoubleEq(value)) << code;
    const Finiteness expected = std::isnan(value)   ? Finiteness::kHasNan
                                : std::isinf(value) ? Finiteness::kHasInfinity
                                                    : Finiteness::kFinite;
    ASSERT_EQ(ScanFiniteness(dtype, codes.data.substr(code * size, size)), expected) << code;
    if (std::isnan(value)) continue;
    ASSERT_EQ(EncodeFloat(dtype, value), static_cast<uint64_t>(code));
  }
}

INSTANTIATE_TEST_SUITE_P(All, NarrowFloatTest,
                         testing::Values(DType::kF16, DType::kBF16, DType::kF8E4M3, DType::kF8E5M2,
                                         DType::kF8E8M0, DType::kF8E4M3Fnuz, DType::kF8E5M2Fnuz));

TEST(FloatsTest, FindsANanAtAnyPosition) {
  for (size_t position = 0; position < 150; ++position) {
    std::vector<float> values(150, -1.5F);
    values[position] = -NAN;
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                 values.size() * sizeof(float));
    ASSERT_EQ(ScanFiniteness(DType::kF32, bytes), Finiteness::kHasNan) << position;
    ASSERT_EQ(ScanFiniteness(DType::kF32, bytes.substr(0, position * sizeof(float))),
              Finiteness::kFinite);
  }
}

}  // namespace
}  // namespace torchd::test
