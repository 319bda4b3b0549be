//! Counts the entries of an Ensure's maps before it is decoded. Decoding a mebibyte of tiny
//! entries would hold up every other call on that thread.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::check::{Check, MAX_ENTRIES};
use crate::model::Result;

/// Each map, with the field numbers of its message and of itself.
const MAPS: [(&str, u32, u32); 5] = [
    ("spec.selector", 2, 3),
    ("spec.labels", 2, 4),
    ("spec.annotations", 2, 5),
    ("adopt_if.selector", 7, 1),
    ("adopt_if.labels", 7, 2),
];

/// Accepts malformed protobuf, which the decoder then rejects with its own error.
pub fn check_map_sizes(mut ensure: &[u8]) -> Result<()> {
    let mut counts = [0; MAPS.len()];
    while let Some((outer, mut message)) = next_field(&mut ensure) {
        if !MAPS.iter().any(|map| map.1 == outer) {
            continue;
        }
        while let Some((inner, _)) = next_field(&mut message) {
            let Some(index) = MAPS.iter().position(|map| (map.1, map.2) == (outer, inner)) else {
                continue;
            };
            counts[index] += 1;
            if counts[index] > MAX_ENTRIES {
                let mut check = Check::default();
                check.too_many_entries(MAPS[index].0);
                return check.finish(());
            }
        }
    }
    Ok(())
}

/// The field's number, and its bytes if it has a length.
fn next_field<'a>(message: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (number, wire_type) = decode_key(message).ok()?;
    if wire_type != WireType::LengthDelimited {
        skip_field(wire_type, number, message, DecodeContext::default()).ok()?;
        return Some((number, &[]));
    }
    let length = usize::try_from(decode_varint(message).ok()?).ok()?;
    Some((number, message.split_off(..length)?))
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::api::v1;

    /// An Ensure with this many entries in each of [`MAPS`].
    fn encoded(sizes: [usize; 5]) -> Vec<u8> {
        let [selector, labels, annotations, wanted_selector, wanted_labels] =
            sizes.map(|size| (0..size).map(|key| (key.to_string(), String::new())).collect());
        let spec = v1::LoadBalancerSpec { selector, labels, annotations, ..Default::default() };
        let request = v1::EnsureLoadBalancerRequest {
            spec: Some(spec),
            adopt: true,
            adopt_if: Some(v1::ServiceMatch { selector: wanted_selector, labels: wanted_labels }),
            ..Default::default()
        };
        request.encode_to_vec()
    }

    #[test]
    fn each_map_is_refused_by_name_just_past_the_limit() {
        check_map_sizes(&encoded([MAX_ENTRIES; 5])).unwrap();
        for (index, (field, ..)) in MAPS.into_iter().enumerate() {
            let mut sizes = [MAX_ENTRIES; 5];
            sizes[index] += 1;
            let message = check_map_sizes(&encoded(sizes)).unwrap_err().message;
            assert!(message.contains(field), "{message}");
        }
    }

    #[test]
    fn a_message_that_is_cut_short_is_left_to_the_decoder() {
        let whole = encoded([3; 5]);
        for length in 0..whole.len() {
            check_map_sizes(&whole[..length]).unwrap();
        }
    }
}
