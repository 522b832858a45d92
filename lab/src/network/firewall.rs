//! A host's nftables rules.

use anyhow::Result;

use super::Host;

#[derive(Clone, Copy)]
pub enum Hook {
    /// Before conntrack and routing.
    Arrival,
    Input,
    Nat,
}

impl Host {
    /// Adds one rule to this host's firewall, in a chain of its own on `hook`.
    pub fn add_rule(&self, hook: Hook, rule: &str) -> Result<()> {
        let chain = match hook {
            Hook::Arrival => "arrival { type filter hook prerouting priority -300",
            Hook::Input => "input { type filter hook input priority 0",
            Hook::Nat => "translate { type nat hook prerouting priority -100",
        };
        self.run(&format!("nft table inet lab {{ chain {chain}; {rule}; }}; }}"))?;
        Ok(())
    }

    /// The packets that have met a rule with a `counter`.
    pub fn counted_by_rules(&self) -> Result<u64> {
        let rules = self.run("nft list ruleset")?;
        let counts = rules.split("counter packets ").skip(1);
        counts.map(|rest| Ok(rest.split(' ').next().unwrap_or_default().parse::<u64>()?)).sum()
    }

    pub fn clear_rules(&self) -> Result<()> {
        self.run("nft flush ruleset").map(drop)
    }
}
