//! Pairs each of the model's enums with the API's.

use super::v1;
use crate::model;

/// A model enum with a counterpart on the wire.
pub trait Wire: Sized {
    fn from_wire(value: i32) -> Option<Self>;
}

macro_rules! pair {
    ($name:ident { $($ours:ident = $theirs:ident),+ } $(, $only_ours:ident)?) => {
        impl From<model::$name> for i32 {
            fn from(value: model::$name) -> Self {
                match value {
                    $(model::$name::$ours => v1::$name::$theirs.into(),)+
                    $(model::$name::$only_ours => v1::$name::Unspecified.into(),)?
                }
            }
        }

        impl Wire for model::$name {
            fn from_wire(value: i32) -> Option<Self> {
                match v1::$name::try_from(value).ok()? {
                    $(v1::$name::$theirs => Some(Self::$ours),)+
                    v1::$name::Unspecified => None,
                }
            }
        }
    };
}

pair!(ServiceType { LoadBalancer = LoadBalancer, NodePort = NodePort, ClusterIP = ClusterIp }, ExternalName);
pair!(Protocol { Tcp = Tcp, Udp = Udp, Sctp = Sctp });
pair!(TrafficPolicy { Cluster = Cluster, Local = Local });
pair!(IpFamily { IPv4 = Ipv4, IPv6 = Ipv6 });
pair!(IpFamilyPolicy { SingleStack = SingleStack, PreferDualStack = PreferDualStack, RequireDualStack = RequireDualStack });
pair!(Severity { Info = Info, Warning = Warning, Error = Error });
pair!(Stage { Credentials = Credentials, Namespace = Namespace, Service = Service, Route = Route, Address = Address, Backends = Backends });
pair!(State { Pending = Pending, Ready = Ready, Deleting = Deleting, Absent = Absent });
pair!(AddressKind { Advertised = Advertised, Ingress = Ingress, Node = Node, ClusterIP = ClusterIp, Gateway = Gateway });
pair!(EnsureOutcome { Created = Created, Updated = Updated, Unchanged = Unchanged, Adopted = Adopted, Deferred = Deferred });
pair!(AddressPolicy { Keep = Keep, Prefer = Prefer });
pair!(DeleteOutcome { Deleted = Deleted, Deleting = Deleting, Absent = Absent, NotOwned = NotOwned, Released = Released });
