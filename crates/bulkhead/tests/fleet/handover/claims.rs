//! What the API server decides when writes to one claim meet.

use bulkhead_fleet::{Claim, Claims};
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::cluster::Cluster;

#[tokio::test]
async fn only_a_write_to_the_version_that_was_read_succeeds() {
    let release = Cluster::shared().install("fleet");
    let link = release.connect();
    let file = Kubeconfig::read_from(&link.kubeconfig).unwrap();
    let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    let mut config = config.unwrap();
    config.proxy_url = None;
    let client = config.try_into().unwrap();
    let claims = Claims::new(bulkhead_fleet::Cluster { client, name: "fleet".into() });
    let write = async |claim: &Claim| claims.write("id", claim.clone()).await.unwrap();

    let first = write(&Claim::new("a", "grip")).await.unwrap();
    assert!(write(&Claim::new("b", "grip")).await.is_none());
    let race = tokio::join!(write(&first), write(&first));
    let ((Some(second), None) | (None, Some(second))) = race else { panic!("{race:?}") };

    claims.delete("id", first).await.unwrap();
    assert!(claims.read("id").await.unwrap().is_some());
    claims.delete("id", second.clone()).await.unwrap();
    assert!(write(&second).await.is_none(), "a deleted claim came back");
    assert!(claims.read("id").await.unwrap().is_none());
}
