// The constants of the elementary functions on floats.
#pragma once

#include <array>

namespace onnxgrad::cpu::fit {

// From the highest degree down, fitted for the least largest error on the range that each serves.
constexpr std::array kExp{
    1.393365035e-3F, 8.363180122e-3F, 4.166646491e-2F, 1.666657698e-1F, 0.5F, 1.0F, 1.0F};
constexpr std::array kTanhNear{-6.108378801e-3F, 2.100598342e-2F,  -5.385298676e-2F,
                               1.333278544e-1F,  -3.333332913e-1F, 1.0F};
constexpr std::array kErfNear{7.882497104e-5F, -8.018854991e-4F, 5.189311942e-3F, -2.685432880e-2F,
                              1.128359746e-1F, -3.761262690e-1F, 1.128379166F};
constexpr std::array kErfFar{1.679044280e-4F,  -2.772494065e-3F, 2.116050913e-2F, -1.017371276e-1F,
                             -6.396720547e-1F, -1.126197707F,    -5.545531158e-4F};

constexpr float kExpLowest = -104.0F;
constexpr float kExpHighest = 89.0F;
constexpr float kRounder =
    0x1.8p23F;  // Adding it rounds to an integer, and leaves that in the low bits.
constexpr float kLog2E = 1.44269504F;
constexpr float kLn2Low = 2.12194440e-4F;  // Minus ln 2, in two parts.
constexpr float kLn2High = -0.693359375F;
constexpr float kTanhSquareLimit = 0.39F;

}  // namespace onnxgrad::cpu::fit
