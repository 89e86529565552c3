select customer, sum(cents)::bigint as cents
from statements
group by customer
order by cents desc, customer
