#include "core/kernels/simd/kernels.h"

#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {

constinit const Kernels kKernels = {.lanes = kLanes,
                                    .panel_width = kPanelWidth,
                                    .multiply = Multiply,
                                    .finish = Finish,
                                    .transpose = Transpose,
                                    .round_to_bf16 = RoundToBf16,
                                    .quantize = Quantize,
                                    .cross_weights = CrossWeights,
                                    .cross_inputs = CrossInputs,
                                    .convolve_channels = ConvolveChannels,
                                    .pool = Pool,
                                    .spread_tiles = SpreadTiles,
                                    .convolve_tiles = ConvolveTiles,
                                    .winograd_scratch = kWinogradScratch,
                                    .attend = Attend,
                                    .attention_scratch = AttentionScratch,
                                    .dot = Dot,
                                    .normalize = Normalize,
                                    .softmax = SoftmaxOfRow,
                                    .average = Average,
                                    .step = Step};

}  // namespace torchd::simd::TORCHD_ISA
