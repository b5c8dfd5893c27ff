//! Encodes rules for the kernel. Numbers are from `nf_tables.h`, `nfnetlink.h` and
//! `nfnetlink_log.h` in `linux/netfilter`; the newest expression, `tproxy`, dates from Linux 4.19.
//!
//! Attribute numbers are local to their message or expression, so each is named where it is used.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::netlink::NETFILTER;

use super::netlink::{self, NLM_F_APPEND, NLM_F_CREATE, Request};
use super::rules::{Step, Table};

const TABLE: &str = "bulkhead";
const LOG_GROUP: u16 = 0;
/// Enough for an IP header with options and the start of a TCP header.
const LOGGED_BYTES: u32 = 96;
/// A batch must fit the socket's send buffer. Only plans with hundreds of rules need a second.
const BATCH_BYTES: usize = 64 * 1024;

const NFNL_SUBSYS_NFTABLES: u8 = 10;
const NFNL_MSG_BATCH_BEGIN: u16 = 0x10;
const NFNL_MSG_BATCH_END: u16 = 0x11;
const NFT_MSG_NEWTABLE: u16 = (NFNL_SUBSYS_NFTABLES as u16) << 8;
const NFT_MSG_NEWCHAIN: u16 = NFT_MSG_NEWTABLE + 3;
const NFT_MSG_NEWRULE: u16 = NFT_MSG_NEWTABLE + 6;
const NFULNL_MSG_CONFIG: u16 = 4 << 8 | 1;
const NFPROTO_IPV4: u8 = 2;
const NFPROTO_IPV6: u8 = 10;
const NF_INET_PRE_ROUTING: u32 = 0;
const NF_INET_LOCAL_OUT: u32 = 3;
const NF_DROP: u32 = 0;
const NF_ACCEPT: u32 = 1;
const NFT_REG_VERDICT: u32 = 0;
const NFT_REG_1: u32 = 1;
const NFT_REG_2: u32 = 2;
const NFT_PAYLOAD_NETWORK_HEADER: u32 = 1;
const NFT_PAYLOAD_TRANSPORT_HEADER: u32 = 2;
const NFT_META_L4PROTO: u32 = 16;
const TCP_FLAG_SYN: u8 = 0x02;

/// Installs the tables, and returns the socket on which [`Step::Log`] delivers.
///
/// One socket does both jobs because closing a netfilter socket can wait for an RCU grace period.
pub fn install(tables: impl Iterator<Item = Table>) -> io::Result<OwnedFd> {
    let socket = netlink::open(Some(NETFILTER))?;
    let mut request = Request::default();
    subscribe_to_log(&mut request);
    request.send(&socket)?;

    batch_mark(&mut request, NFNL_MSG_BATCH_BEGIN);
    for table in tables {
        // `struct nfgenmsg`: family, version, resource.
        let header = [if table.ipv6 { NFPROTO_IPV6 } else { NFPROTO_IPV4 }, 0, 0, 0];
        request.message(NFT_MSG_NEWTABLE, NLM_F_CREATE, &header, |message| {
            message.text(1, TABLE); // NFTA_TABLE_NAME
        });
        for (name, hook, rules) in [
            ("output", NF_INET_LOCAL_OUT, &table.output),
            ("prerouting", NF_INET_PRE_ROUTING, &table.prerouting),
        ] {
            add_chain(&mut request, &header, name, hook);
            for steps in rules {
                if request.len() > BATCH_BYTES {
                    batch_mark(&mut request, NFNL_MSG_BATCH_END);
                    request.send(&socket)?;
                    batch_mark(&mut request, NFNL_MSG_BATCH_BEGIN);
                }
                add_rule(&mut request, &header, name, steps);
            }
        }
    }
    batch_mark(&mut request, NFNL_MSG_BATCH_END);
    request.send(&socket)?;
    Ok(socket)
}

fn subscribe_to_log(request: &mut Request) {
    let [high, low] = LOG_GROUP.to_be_bytes();
    let [a, b, c, d] = LOGGED_BYTES.to_be_bytes();
    request.message(NFULNL_MSG_CONFIG, 0, &[0, 0, high, low], |message| {
        message.bytes(1, &[1]); // NFULA_CFG_CMD: NFULNL_CFG_CMD_BIND
        message.bytes(2, &[a, b, c, d, 2, 0]); // NFULA_CFG_MODE: NFULNL_COPY_PACKET
        message.be32(5, 1); // NFULA_CFG_QTHRESH: deliver each packet without waiting for more
    });
}

fn batch_mark(request: &mut Request, mark: u16) {
    request.message(mark, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES], |_| {});
}

fn add_chain(request: &mut Request, header: &[u8], name: &str, hook: u32) {
    request.message(NFT_MSG_NEWCHAIN, NLM_F_CREATE, header, |message| {
        message.text(1, TABLE); // NFTA_CHAIN_TABLE
        message.text(3, name); // NFTA_CHAIN_NAME
        message.be32(5, NF_DROP); // NFTA_CHAIN_POLICY
        // NFTA_CHAIN_HOOK
        message.nested(4, |place| {
            place.be32(1, hook); // NFTA_HOOK_HOOKNUM
            place.be32(2, 0); // NFTA_HOOK_PRIORITY
        });
    });
}

fn add_rule(request: &mut Request, header: &[u8], chain: &str, steps: &[Step]) {
    request.message(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, header, |message| {
        message.text(1, TABLE); // NFTA_RULE_TABLE
        message.text(2, chain); // NFTA_RULE_CHAIN
        // NFTA_RULE_EXPRESSIONS
        message.nested(4, |rule| steps.iter().for_each(|&step| add_step(rule, step)));
    });
}

fn add_step(rule: &mut Request, step: Step) {
    match step {
        Step::To(first, last) => {
            let (offset, length) = if first.is_ipv6() { (24, 16) } else { (16, 4) };
            load(rule, NFT_PAYLOAD_NETWORK_HEADER, offset, length);
            test(rule, &octets(first), &octets(last));
        }
        Step::Protocol(number) => {
            expression(rule, "meta", |meta| {
                meta.be32(1, NFT_REG_1); // NFTA_META_DREG
                meta.be32(2, NFT_META_L4PROTO); // NFTA_META_KEY
            });
            test(rule, &[number], &[number]);
        }
        Step::Port(first, last) => {
            load(rule, NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2);
            test(rule, &first.to_be_bytes(), &last.to_be_bytes());
        }
        Step::NotSyn => {
            load(rule, NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
            expression(rule, "bitwise", |bitwise| {
                bitwise.be32(1, NFT_REG_1); // NFTA_BITWISE_SREG
                bitwise.be32(2, NFT_REG_1); // NFTA_BITWISE_DREG
                bitwise.be32(3, 1); // NFTA_BITWISE_LEN
                value(bitwise, 4, &[TCP_FLAG_SYN]); // NFTA_BITWISE_MASK
                value(bitwise, 5, &[0]); // NFTA_BITWISE_XOR
            });
            test(rule, &[0], &[0]);
        }
        Step::Deliver(socket) => {
            set(rule, NFT_REG_1, &octets(socket.ip()));
            set(rule, NFT_REG_2, &socket.port().to_be_bytes());
            let family = if socket.is_ipv6() { NFPROTO_IPV6 } else { NFPROTO_IPV4 };
            expression(rule, "tproxy", |tproxy| {
                tproxy.be32(1, family.into()); // NFTA_TPROXY_FAMILY
                tproxy.be32(2, NFT_REG_1); // NFTA_TPROXY_REG_ADDR
                tproxy.be32(3, NFT_REG_2); // NFTA_TPROXY_REG_PORT
            });
        }
        Step::Log => expression(rule, "log", |log| {
            log.bytes(1, &LOG_GROUP.to_be_bytes()); // NFTA_LOG_GROUP
        }),
        Step::Reset => expression(rule, "reject", |reject| {
            reject.be32(1, 1); // NFTA_REJECT_TYPE: NFT_REJECT_TCP_RST
        }),
        Step::Accept => expression(rule, "immediate", |immediate| {
            immediate.be32(1, NFT_REG_VERDICT); // NFTA_IMMEDIATE_DREG
            // NFTA_IMMEDIATE_DATA, NFTA_DATA_VERDICT, NFTA_VERDICT_CODE
            immediate.nested(2, |data| data.nested(2, |verdict| verdict.be32(1, NF_ACCEPT)));
        }),
    }
}

/// Copies bytes of a header to the first register.
fn load(rule: &mut Request, header: u32, offset: u32, length: u32) {
    expression(rule, "payload", |payload| {
        payload.be32(1, NFT_REG_1); // NFTA_PAYLOAD_DREG
        payload.be32(2, header); // NFTA_PAYLOAD_BASE
        payload.be32(3, offset); // NFTA_PAYLOAD_OFFSET
        payload.be32(4, length); // NFTA_PAYLOAD_LEN
    });
}

/// Ends the rule unless the first register is between two values, inclusive.
fn test(rule: &mut Request, first: &[u8], last: &[u8]) {
    expression(rule, "range", |range| {
        range.be32(1, NFT_REG_1); // NFTA_RANGE_SREG
        range.be32(2, 0); // NFTA_RANGE_OP: NFT_RANGE_EQ
        value(range, 3, first); // NFTA_RANGE_FROM_DATA
        value(range, 4, last); // NFTA_RANGE_TO_DATA
    });
}

fn set(rule: &mut Request, register: u32, bytes: &[u8]) {
    expression(rule, "immediate", |immediate| {
        immediate.be32(1, register); // NFTA_IMMEDIATE_DREG
        value(immediate, 2, bytes); // NFTA_IMMEDIATE_DATA
    });
}

fn expression(rule: &mut Request, name: &str, fill: impl FnOnce(&mut Request)) {
    // NFTA_LIST_ELEM
    rule.nested(1, |element| {
        element.text(1, name); // NFTA_EXPR_NAME
        element.nested(2, fill); // NFTA_EXPR_DATA
    });
}

fn value(parent: &mut Request, kind: u16, bytes: &[u8]) {
    parent.nested(kind, |data| data.bytes(1, bytes)); // NFTA_DATA_VALUE
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
