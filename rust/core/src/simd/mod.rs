//! Vectors and instruction sets. This is the only module with CPU-specific code.
//!
//! All other code is written once, on [`Vector`], and is generic over an [`Isa`].

mod axis;
mod buffer;
mod exp;
mod ln;
mod mask;
mod math;
mod normal;
mod reduce;
mod shuffle;
mod vector;

pub(crate) use axis::{
    ExpertLanes, ExpertSum, LaneAxis, LearnerLanes, MAX_EXPERTS_FOR_LEARNER_LANES,
    fold_in_sum_order,
};
pub(crate) use buffer::{
    as_narrow, as_narrow_mut, as_scalars, as_scalars_mut, ensure_length, prefetch, reset_buffer,
};
pub(crate) use exp::Rate;
pub(crate) use mask::Mask;
pub(crate) use math::evaluate_polynomial;
pub(crate) use normal::MAX_NORMAL_SCORE;
pub(crate) use reduce::{
    AccumulatorSlot, Reduction, add_group_sums, dot, find_simplex_threshold, ln_sum_exp,
    reduce_min, visit_with_accumulators,
};
pub(crate) use shuffle::{compute_horizontal_sums, sort_lanes, transpose, unzip, zip};
pub(crate) use vector::Vector;

use std::marker::PhantomData;

use fearless_simd::Simd;

/// The lane count of a narrow vector, and of each subvector of a wide one.
pub(crate) const LANES: usize = 8;

/// An instruction set that this CPU supports, and a vector width.
///
/// A wide vector consists of several narrow subvectors that are processed in lockstep. In a long
/// dependency chain, such as the substitution, this adds instruction-level parallelism.
pub(crate) trait Isa: Copy + Send + Sync + 'static {
    type Token: Token;
    type Subvectors<T: Copy + Send + Sync>: Copy + Send + Sync + AsRef<[T]>;
    type Narrow: Isa<Token = Self::Token>;
    type Wide: Isa;
    const SUBVECTOR_COUNT: usize;
    /// True for SSE2 only. Optional fast paths are not compiled for it, to limit the code size.
    const IS_BASELINE: bool = <Self::Token as Token>::IS_BASELINE;
    const LANES: usize = LANES * Self::SUBVECTOR_COUNT;

    fn build_subvectors<T: Copy + Send + Sync>(
        build_subvector: impl FnMut(usize) -> T,
    ) -> Self::Subvectors<T>;
}

/// Evidence that the CPU supports an instruction set. Only [`dispatch!`] names the implementing
/// types, and only for a detected [`SimdLevel`], so generic code may create a token.
pub(crate) trait Token: Simd {
    type Wide: Isa;
    const IS_BASELINE: bool;

    fn get_token() -> Self;
}

#[derive(Clone, Copy)]
pub(crate) struct Cpu<T, const SUBVECTOR_COUNT: usize>(PhantomData<T>);

macro_rules! impl_isa {
    ($count:literal: $($i:literal)*) => {
        impl<K: Token> Isa for Cpu<K, $count> {
            type Token = K;
            type Subvectors<T: Copy + Send + Sync> = [T; $count];
            type Narrow = Cpu<K, 1>;
            type Wide = K::Wide;
            const SUBVECTOR_COUNT: usize = $count;

            #[inline(always)]
            fn build_subvectors<T: Copy + Send + Sync>(
                mut build_subvector: impl FnMut(usize) -> T,
            ) -> [T; $count] {
                [$(build_subvector($i)),*]
            }
        }
    };
}
impl_isa!(1: 0);
impl_isa!(2: 0 1);
impl_isa!(4: 0 1 2 3);

macro_rules! instruction_sets {
    ($(
        $(#[$cfg:meta])*
        $token:ident $name:literal $wide:literal $is_baseline:literal $detect:expr;
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum InstructionSet { $($(#[$cfg])* $token,)* }

        $($(#[$cfg])*
        impl Token for fearless_simd::$token {
            type Wide = Cpu<Self, $wide>;
            const IS_BASELINE: bool = $is_baseline;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "the call is safe for the CPU's baseline")]
            fn get_token() -> Self {
                // SAFETY: only `dispatch!` names this type, and only for a detected `SimdLevel`.
                unsafe { Self::assume_supported() }
            }
        })*

        impl SimdLevel {
            /// Returns the instruction sets of this CPU, widest first.
            pub fn list_available() -> Vec<Self> {
                let mut levels = Vec::new();
                $($(#[$cfg])*
                if $detect(fearless_simd::Level::new()).is_some() {
                    levels.push(Self(InstructionSet::$token));
                })*
                levels
            }

            pub fn get_name(self) -> &'static str {
                match self.0 { $($(#[$cfg])* InstructionSet::$token => $name,)* }
            }
        }

        /// Evaluates `$body` with the type `$S` set to the narrow `Isa` of `$level`.
        macro_rules! dispatch {
            ($level:expr, $S:ident => $body:expr) => {
                match $level.get_instruction_set() {
                    $($(#[$cfg])* $crate::simd::InstructionSet::$token => {
                        type $S = $crate::simd::Cpu<fearless_simd::$token, 1>;
                        $body
                    })*
                }
            };
        }
    };
}

// Columns: token type, public name, subvectors in a wide vector (enough to fill four registers),
// `IS_BASELINE`, and the detection function.
instruction_sets! {
    #[cfg(target_arch = "x86_64")]
    Avx512 "avx512" 4 false fearless_simd::Level::as_avx512;
    #[cfg(target_arch = "x86_64")]
    Avx2 "avx2" 2 false fearless_simd::Level::as_avx2;
    #[cfg(target_arch = "x86_64")]
    Sse2 "sse2" 1 true fearless_simd::Level::as_sse2;
    #[cfg(target_arch = "aarch64")]
    Neon "neon" 1 false fearless_simd::Level::as_neon;
}

/// An instruction set that was detected on this CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimdLevel(InstructionSet);

impl SimdLevel {
    pub(crate) fn get_instruction_set(self) -> InstructionSet {
        self.0
    }
}

/// Compiles the body with the CPU features of `S`.
///
/// Each function that it calls on vectors must be `#[inline(always)]` or a kernel itself, so bodies
/// use `for` loops instead of iterator adapters with closures. Pass vectors and structs by
/// reference: a copy made outside the kernel is written with narrow stores, and a wide load of it
/// stalls store forwarding. Mark the function around a large kernel `#[inline(never)]`, so that its
/// code exists once per instruction set.
macro_rules! kernel {
    ($body:block) => {
        fearless_simd::Simd::vectorize(
            <<S as $crate::simd::Isa>::Token as $crate::simd::Token>::get_token(),
            #[inline(always)]
            move || $body,
        )
    };
}

/// Compiles the body once more for each listed value of `$length`, so that its inner loops unroll.
/// The default list is the common forecast widths. The baseline gets only the general case.
macro_rules! unrolled {
    ($length:ident, [$($common:literal),*], $body:block) => {
        match $length {
            $($common if const { !<S as $crate::simd::Isa>::IS_BASELINE } => {
                let $length: usize = $common;
                $body
            })*
            _ => $body,
        }
    };
    ($width:ident, $body:block) => {
        $crate::simd::unrolled!($width, [2, 3, 4], $body)
    };
}

/// Builds the subvectors of a vector from an expression in the subvector index.
macro_rules! subvectors {
    ($index:pat => $subvector:expr) => {
        S::build_subvectors(
            #[inline(always)]
            |$index| $subvector,
        )
    };
}

use subvectors;
#[allow(
    clippy::single_component_path_imports,
    reason = "a `use` makes a macro importable by path"
)]
pub(crate) use {dispatch, kernel, unrolled};
