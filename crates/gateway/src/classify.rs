//! Sorts addresses into public ones and those that a name must not lead to unasked.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bulkhead_plan::event::Reason::{
    self, HostAddress, LinkLocalAddress, MetadataAddress, NoSuchAddress, PrivateAddress,
    PublicAddress, ReservedAddress,
};

/// The first match counts.
const IPV4: &[([u8; 4], u32, Reason)] = &[
    ([169, 254, 169, 254], 32, MetadataAddress), // most clouds
    ([169, 254, 170, 2], 32, MetadataAddress),   // Amazon ECS
    ([100, 100, 100, 200], 32, MetadataAddress), // Alibaba
    ([168, 63, 129, 16], 32, MetadataAddress),   // Azure, in public space
    ([192, 0, 0, 192], 32, MetadataAddress),     // Oracle
    ([0, 0, 0, 0], 8, NoSuchAddress),            // Linux takes 0.0.0.0 for loopback
    ([224, 0, 0, 0], 4, NoSuchAddress),          // multicast
    ([255, 255, 255, 255], 32, NoSuchAddress),   // broadcast
    ([127, 0, 0, 0], 8, HostAddress),
    ([169, 254, 0, 0], 16, LinkLocalAddress),
    ([10, 0, 0, 0], 8, PrivateAddress),
    ([172, 16, 0, 0], 12, PrivateAddress),
    ([192, 168, 0, 0], 16, PrivateAddress),
    ([100, 64, 0, 0], 10, PrivateAddress), // carrier-grade NAT
    ([192, 0, 0, 0], 24, ReservedAddress), // protocol assignments
    ([192, 0, 2, 0], 24, ReservedAddress), // documentation
    ([198, 51, 100, 0], 24, ReservedAddress), // documentation
    ([203, 0, 113, 0], 24, ReservedAddress), // documentation
    ([192, 88, 99, 0], 24, ReservedAddress), // 6to4 relays
    ([198, 18, 0, 0], 15, ReservedAddress), // benchmarking, and our placeholders
    ([240, 0, 0, 0], 4, ReservedAddress),
];

/// The first match counts, and what matches nothing is reserved.
const IPV6: &[([u16; 8], u32, Reason)] = &[
    ([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254], 128, MetadataAddress), // Amazon
    ([0, 0, 0, 0, 0, 0, 0, 0], 128, NoSuchAddress),
    ([0xff00, 0, 0, 0, 0, 0, 0, 0], 8, NoSuchAddress), // multicast
    ([0, 0, 0, 0, 0, 0, 0, 1], 128, HostAddress),
    ([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10, LinkLocalAddress),
    ([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7, PrivateAddress),
    ([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10, PrivateAddress), // site-local
    ([0x2001, 0, 0, 0, 0, 0, 0, 0], 23, ReservedAddress), // protocol assignments, with Teredo
    ([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0], 32, ReservedAddress), // documentation
    ([0x3fff, 0, 0, 0, 0, 0, 0, 0], 20, ReservedAddress), // documentation
    ([0x2000, 0, 0, 0, 0, 0, 0, 0], 3, PublicAddress),
];

/// What kind of address this is. One that carries an IPv4 address is judged by that.
pub fn classify(address: IpAddr) -> Reason {
    match embedded(address).map_or(address, IpAddr::V4) {
        IpAddr::V4(address) => IPV4
            .iter()
            .find(|(net, bits, _)| {
                (address.to_bits() ^ Ipv4Addr::from(*net).to_bits()).leading_zeros() >= *bits
            })
            .map_or(PublicAddress, |row| row.2),
        IpAddr::V6(address) => IPV6
            .iter()
            .find(|(net, bits, _)| {
                (address.to_bits() ^ Ipv6Addr::from(*net).to_bits()).leading_zeros() >= *bits
            })
            .map_or(ReservedAddress, |row| row.2),
    }
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to.
pub fn embedded(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(address) = address else { return None };
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some((u32::from(high) << 16 | u32::from(low)).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_range_is_classified_up_to_its_edges() {
        let table = [
            (
                PublicAddress,
                "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255",
            ),
            (
                PublicAddress,
                "172.32.0.0 198.17.255.255 198.20.0.0 223.255.255.255 2001:200:: 2600::1",
            ),
            (PrivateAddress, "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1"),
            (PrivateAddress, "100.64.0.0 100.127.255.255 fc00:: fdff::1 fec0::1"),
            (HostAddress, "127.0.0.1 127.255.255.255 ::1"),
            (LinkLocalAddress, "169.254.0.0 169.254.255.255 fe80::1 febf::1"),
            (MetadataAddress, "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16"),
            (MetadataAddress, "192.0.0.192 fd00:ec2::254"),
            (NoSuchAddress, "0.0.0.0 0.1.2.3 224.0.0.1 239.255.255.255 255.255.255.255 :: ff02::1"),
            (
                ReservedAddress,
                "198.18.0.1 198.19.255.255 192.0.2.1 198.51.100.1 203.0.113.1 240.0.0.1",
            ),
            (ReservedAddress, "2001::1 2001:db8::1 3fff::1 100::1 4000::1 64:ff9b:1::1"),
            (ReservedAddress, "::127.0.0.1 ::ffff:0:127.0.0.1"),
        ];
        for (class, addresses) in table {
            for address in addresses.split(' ') {
                assert_eq!(classify(address.parse().unwrap()), class, "{address}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_ipv6_wrapping_does_not_change_the_class(row in 0..IPV4.len(), low: u8, any: u32) {
            let [a, b, c, d] = IPV4[row].0;
            for inner in [Ipv4Addr::new(a, b, c, d), Ipv4Addr::new(a, b, c, low), any.into()] {
                let bits = u128::from(inner.to_bits());
                for outer in [0xffff << 32 | bits, 0x64_ff9b << 96 | bits, 0x2002 << 112 | bits << 80 | 1] {
                    prop_assert_eq!(classify(Ipv6Addr::from(outer).into()), classify(inner.into()));
                }
            }
        }
    }
}
