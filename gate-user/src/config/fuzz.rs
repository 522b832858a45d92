//! Any value for any key, from a file or through the control socket.

use std::{net::IpAddr, path::Component, time::Duration};

use ipnet::IpNet;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::{values::*, *};
use crate::{admission::Limit, daemon::control::Request};

const GATE: &str = "[[gate]]\nname = \"a\"\nport = 1\n";
const CLASS: &str = "[[gate.class]]\nname = \"b\"\nfrom = [\"::1\"]\n";

const TUNABLES: &str =
    "mode|refuse|limit|max_connections|target|drop_mode|grace_count|newest_first";

/// As it is written in a file. Many are right for some key, and many nearly so.
fn value() -> impl Strategy<Value = String> {
    prop_oneof![
        "-?[0-9]{1,5}|[0-9]{17,21}|true|false|nan|1e99|\\[\\]|\\{\\}|1979-05-27",
        "\"(auto|statements|observe|enforce|off|postgres|patient|bypass|)\"",
        "\"([0-9]{1,3}(\\.[0-9]{1,20})?|[0-9]{18,20})(ns|us|ms|s|y)( [0-9]{1,10}(ns|ms))?\"",
        "\\[\"[0-9a-f:./]{0,12}\"\\]",
        any::<String>().prop_map(|text| toml::Value::from(text).to_string()),
    ]
}

/// Changes, inserts or removes a byte here and there.
fn mangled(text: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let edit = (any::<Index>(), 0..2usize, vec(any::<u8>(), 0..2));
    (text, vec(edit, 0..3)).prop_map(|(text, edits)| {
        let mut bytes = text.into_bytes();
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..at + removed, inserted);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

fn file() -> impl Strategy<Value = String> {
    let lines = |keys: &str| {
        let line = (prop::string::string_regex(keys).unwrap(), value());
        vec(line.prop_map(|(key, value)| format!("{key} = {value}\n")), 0..2)
    };
    (
        lines(TUNABLES),
        lines("protocol|tls_cert|tls_key"),
        lines("cgroups|users|tags|shapes|refuse|priority|wait|elastic"),
    )
        .prop_map(|(tunables, others, class)| {
            [GATE, &tunables.concat(), &others.concat(), CLASS, &class.concat()].concat()
        })
}

fn set_request() -> impl Strategy<Value = String> {
    vec((TUNABLES, value()), 1..3)
        .prop_map(|settings| serde_json::to_string(&Request::Set { gate: None, settings }).unwrap())
}

fn is_within_bounds(gate: &GateConfig) -> bool {
    let policy = gate.policy();
    (Duration::from_millis(1)..=Duration::from_secs(1)).contains(&policy.target)
        && policy.grace_count.get() <= 1000
        && !matches!(policy.limit, Limit::Fixed(limit) if limit.get() > 8192)
        && printable(gate.name()) == gate.name()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_file_is_within_bounds_or_has_a_mistake_that_can_be_shown(text in mangled(file())) {
        match Config::parse(&text) {
            Ok(config) => prop_assert!(config.gates.iter().all(is_within_bounds)),
            Err(Mistake { at, message }) => prop_assert!(at.start <= text.len() && !message.is_empty()),
        }
    }

    #[test]
    fn set_takes_whatever_a_file_takes(key in TUNABLES, value in value()) {
        if let Ok(config) = Config::parse(&format!("{GATE}{key} = {value}")) {
            let mut gate = GateConfig::for_port(NonZeroU16::MIN);
            prop_assert!(gate.set(&key, &value).is_ok());
            prop_assert_eq!(gate.policy(), config.gates[0].policy());
        }
    }

    #[test]
    fn a_control_request_stays_within_bounds_or_changes_nothing(line in mangled(set_request())) {
        let Ok(Request::Set { settings, .. }) = serde_json::from_str(&line) else { return Ok(()) };
        let mut gate = GateConfig::for_port(NonZeroU16::MIN);
        for (key, value) in settings {
            let before = gate.clone();
            if let Err(error) = gate.set(&key, &value) {
                prop_assert_eq!(&gate, &before);
                prop_assert_eq!(printable(&error.to_string()), error.to_string());
            }
            prop_assert!(is_within_bounds(&gate));
        }
    }

    #[test]
    fn a_network_holds_the_addresses_that_it_was_written_for(
        address: [u8; 4],
        prefix in 0..40u8,
        flipped in 0..32u32,
    ) {
        let other = std::net::Ipv4Addr::from(u32::from_be_bytes(address) ^ 1 << flipped);
        let written = IpNet::new(address.into(), prefix).ok();
        let read = Network::try_from(format!("{}/{prefix}", IpAddr::from(address))).ok();
        prop_assert_eq!(
            read.map(|network| network.0.contains(&other.to_ipv6_mapped())),
            written.map(|network| network.contains(&IpAddr::from(other)))
        );
    }

    #[test]
    fn a_cgroup_is_always_below_the_root(text in "(/|\\.|\\.\\.|a|\\PC){0,8}") {
        if let Ok(CgroupPath(path)) = CgroupPath::try_from(text) {
            let full = Path::new("/root").join(path);
            prop_assert!(full.parent().is_some_and(|parent| parent.starts_with("/root")));
            prop_assert!(full.components().all(|part| part != Component::ParentDir));
        }
    }
}
