select strftime(day, '%Y-%m') as month, count(*) as orders, sum(quantity * unit_cents)::bigint as cents
from orders
group by month
order by month
